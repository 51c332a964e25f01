"""One request's time in the engine, and the stream that tells its client."""

from __future__ import annotations

import asyncio
import json
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing, suppress

from fastapi import Request
from sse_starlette import EventSourceResponse, ServerSentEvent

from ...generation.request import Request as Generation
from ...storage.json_files import Json
from .bodies import CLIENT_LEFT
from .engine import Engine, Event, Job
from .errors import ApiError
from .protocols.reply import Reply

KEEP_ALIVE_SECONDS = 5.0


class Exchange:
    """One request's jobs in the engine. They are cancelled when the client leaves or one of them fails."""

    def __init__(
        self, request: Request, rows: Sequence[Generation], engine: Engine, on_first: Callable[[float], None]
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._state = request.state
        self._on_first = on_first
        self._events: asyncio.Queue[Event | ApiError] = asyncio.Queue()
        self.jobs = [Job(index, row, self._emit, request.state.caller) for index, row in enumerate(rows)]
        engine.submit(self.jobs)
        self._watcher = asyncio.create_task(self._watch(request))

    def stream(self, reply: Reply) -> EventSourceResponse:
        """While a long prompt is read, comments tell clients and proxies that it is alive."""
        return EventSourceResponse(
            self._events_of(reply),
            ping=KEEP_ALIVE_SECONDS,
            ping_message_factory=lambda: ServerSentEvent(comment="reading", sep="\n"),
            sep="\n",
            shutdown_grace_period=math.inf,  # The engine ends it, in the protocol's own way.
        )

    async def _events_of(self, reply: Reply) -> AsyncIterator[Json]:
        failure = None
        try:
            async with aclosing(self.chunks(reply)) as chunks:
                async for chunk in chunks:
                    yield _as_an_event(chunk, reply)
        except ApiError as error:
            failure = error.with_traceback(None)
        for last in reply.last_chunks(failure):
            yield _as_an_event(last, reply)

    async def chunks(self, reply: Reply) -> AsyncGenerator[Json, None]:
        try:
            unfinished = len(self.jobs)
            is_first = True
            while unfinished:
                event = await self._events.get()
                if isinstance(event, ApiError):
                    self._state.status = event.status
                    raise event
                if is_first:
                    self._on_first(time.monotonic() - self._state.began)
                is_first = False
                if event.piece.finish_reason:
                    unfinished -= 1
                # A scored prompt brings all its tokens in one event, and spelling them would hold up other clients.
                chunks = reply.add(event) if len(event.scores) <= 1 else await asyncio.to_thread(reply.add, event)
                for chunk in chunks:
                    yield chunk
        finally:
            self._watcher.cancel()
            self._cancel()

    def _emit(self, event: Event | ApiError) -> None:
        with suppress(RuntimeError):  # The loop is closed: the server is shutting down.
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def _watch(self, request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._cancel()
        self._events.put_nowait(ApiError(CLIENT_LEFT, "the client left"))

    def _cancel(self) -> None:
        for job in self.jobs:
            job.is_cancelled = True
            # So that no cycle keeps them.
            job.emit = lambda _: None
            job.body = None
            job.waits_for = None


def _as_an_event(chunk: Json | str, reply: Reply) -> Json:
    if isinstance(chunk, str):
        return {"data": chunk}
    return {"data": json.dumps(chunk), "event": chunk["type"] if reply.names_its_events else None}

"""The HTTP routes."""

from __future__ import annotations

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from transformers import PreTrainedTokenizerBase

from .engine import Engine, Event, Job
from .guided import GuidedPicker
from .intake import Intake
from .replies import Json, Reply
from .schemas import ApiError, Chat, Completion, parse

_CLIENT_LEFT = 499


def create_app(
    engine: Engine,
    tokenizer: PreTrainedTokenizerBase,
    model_name: str,
    api_key: str | None = None,
    origins: Sequence[str] = (),
) -> FastAPI:
    app, intake, started = FastAPI(openapi_url=None), Intake(engine, tokenizer), int(time.time())
    if origins:
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])

    async def authorise(request: Request) -> None:
        given = request.headers.get("authorization", "").encode("latin-1")
        if api_key and not secrets.compare_digest(given, f"Bearer {api_key}".encode()):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    async def answer(request: Request, schema: type[Chat] | type[Completion]) -> Response:
        body = await asyncio.to_thread(parse, schema, await _read_json(request, engine.limits.max_body_bytes))
        exchange = _Exchange(request, await asyncio.to_thread(intake.requests, body), engine)
        reply = Reply(body, exchange.jobs, model_name, tokenizer)
        if body.stream:
            chunks = _server_sent(exchange.chunks(reply), reply, body.stream_options.include_usage)
            return StreamingResponse(chunks, media_type="text/event-stream")
        async for _ in exchange.chunks(reply):
            pass
        return _respond(reply.whole())

    @app.get("/health")
    async def health() -> Response:
        return _respond({"status": "ok", **engine.load})

    @app.get("/v1/models", dependencies=[Depends(authorise)])
    async def models() -> Response:
        model = {"id": model_name, "object": "model", "created": started, "owned_by": "inf_llm"}
        return _respond({"object": "list", "data": [model | {"max_model_len": engine.limits.max_tokens}]})

    @app.post("/v1/chat/completions", dependencies=[Depends(authorise)])
    async def chat(request: Request) -> Response:
        return await answer(request, Chat)

    @app.post("/v1/completions", dependencies=[Depends(authorise)])
    async def completions(request: Request) -> Response:
        return await answer(request, Completion)

    @app.exception_handler(ApiError)
    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: ApiError | HTTPException) -> Response:
        error = error if isinstance(error, ApiError) else ApiError(error.status_code, error.detail)
        return _respond(error.body, error.status)

    return app


class _Exchange:
    """One request's jobs in the engine. They are cancelled when the client leaves or one of them fails."""

    def __init__(self, request: Request, rows: Sequence[Any], engine: Engine) -> None:
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Event | ApiError] = asyncio.Queue()
        self.jobs = [Job(index, row, self._emit) for index, row in enumerate(rows)]
        engine.submit(self.jobs)
        self._watcher = asyncio.create_task(self._watch(request))

    async def chunks(self, reply: Reply) -> AsyncIterator[Json]:
        try:
            unfinished = len(self.jobs)
            while unfinished:
                event = await self._events.get()
                if isinstance(event, ApiError):
                    raise event
                picker = event.job.request.picker
                if isinstance(picker, GuidedPicker) and picker.error:
                    raise ApiError(400, picker.error)
                unfinished -= event.piece.finish_reason is not None
                # A scored prompt brings all its tokens in one event, and spelling them would hold up other clients.
                yield reply.add(event) if len(event.scores) <= 1 else await asyncio.to_thread(reply.add, event)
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
        self._events.put_nowait(ApiError(_CLIENT_LEFT, "the client left"))

    def _cancel(self) -> None:
        for job in self.jobs:
            job.is_cancelled = True


async def _server_sent(chunks: AsyncIterator[Json], reply: Reply, include_usage: bool) -> AsyncIterator[str]:
    try:
        async for chunk in chunks:
            yield f"data: {json.dumps(chunk)}\n\n"
        if include_usage:
            yield f"data: {json.dumps(reply.usage_chunk())}\n\n"
    except ApiError as error:
        yield f"data: {json.dumps(error.body)}\n\n"
    yield "data: [DONE]\n\n"


async def _read_json(request: Request, limit: int) -> Any:
    # A web page can post other types to a local server without asking; for this one the browser asks first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "the Content-Type must be application/json")
    too_large = ApiError(413, f"the body is larger than this server's limit of {limit:,} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > limit:
                raise too_large
        return json.loads(body)
    except ClientDisconnect as error:
        raise ApiError(_CLIENT_LEFT, "the client left") from error
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from error


def _respond(body: Json, status: int = 200) -> Response:
    """As ASCII, since a message may quote a lone surrogate."""
    return Response(json.dumps(body), status, media_type="application/json")

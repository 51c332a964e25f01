"""The HTTP routes."""

from __future__ import annotations

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from transformers import PreTrainedTokenizerBase

from ..generation.running_batch import check_ids
from ..hf.text.chat_template import Arguments
from .bodies import CLIENT_LEFT, read_json
from .engine import Engine, Event, Job
from .errors import ApiError
from .intake import Intake, refusing
from .logprobs import Json, Speller
from .metrics import Metrics, Recorder
from .replies import Reply
from .schemas import Chat, Completion, Detokenize, TokenizeChat, TokenizeText, parse

KEEP_ALIVE_SECONDS = 5.0


def create_app(
    engine: Engine,
    tokenizer: PreTrainedTokenizerBase,
    model_name: str,
    api_key: str | None = None,
    origins: Sequence[str] = (),
    template_arguments: Arguments | None = None,
) -> FastAPI:
    app, intake = FastAPI(openapi_url=None), Intake(engine, tokenizer, template_arguments or {})
    speller, metrics, limits = Speller(tokenizer), Metrics(engine), engine.limits
    model = {"id": model_name, "object": "model", "created": int(time.time()), "owned_by": "inf_llm"}
    model["max_model_len"] = limits.max_tokens
    if origins:
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])

    app.add_middleware(Recorder, metrics=metrics)

    async def authorise(request: Request) -> None:
        given = request.headers.get("authorization", "").encode("latin-1")
        if api_key and not secrets.compare_digest(given, f"Bearer {api_key}".encode()):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    async def answer(request: Request, schema: type[Chat] | type[Completion]) -> Response:
        body: Any = await asyncio.to_thread(parse, schema, await read_json(request, limits))
        exchange = _Exchange(
            request, await asyncio.to_thread(intake.requests, body), engine, metrics.first_token.observe
        )
        reply = request.state.reply = Reply(body, exchange.jobs, model_name, speller)
        if body.stream:
            chunks = _server_sent(exchange.chunks(reply), reply, body.stream_options.include_usage)
            return StreamingResponse(_kept_alive(chunks), media_type="text/event-stream")
        async for _ in exchange.chunks(reply):
            pass
        return _respond(reply.whole())

    guarded = APIRouter(dependencies=[Depends(authorise)])

    @app.get("/health")
    async def health() -> Response:
        return _respond({"status": (status := engine.status), **engine.load}, 200 if status == "ok" else 503)

    @guarded.get("/metrics")
    async def prometheus() -> Response:
        page, media_type = metrics.exposition()
        return Response(page, media_type=media_type)

    @guarded.get("/v1/models")
    async def models() -> Response:
        return _respond({"object": "list", "data": [model]})

    @guarded.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if name != model_name:
            raise ApiError(404, f"this server has only the model {model_name!r}", "model", "model_not_found")
        return _respond(model)

    @guarded.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, Chat)

    @guarded.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await answer(request, Completion)

    @guarded.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        given = await read_json(request, limits)
        body: Any = parse(TokenizeChat if isinstance(given, dict) and given.get("messages") else TokenizeText, given)
        ids = await asyncio.to_thread(intake.tokens, body)
        names = tokenizer.convert_ids_to_tokens(ids) if body.return_token_strs else None
        return _respond({"count": len(ids), "max_model_len": limits.max_tokens, "tokens": ids, "token_strs": names})

    @guarded.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        with refusing():
            ids = check_ids(parse(Detokenize, await read_json(request, limits)).tokens, engine.runner.vocab_size)
        return _respond({"prompt": await asyncio.to_thread(speller.decode, ids)})

    @guarded.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        info = {"tokenizer_class": type(tokenizer).__name__, "chat_template": tokenizer.chat_template}
        return _respond(info | {name: str(token) for name, token in tokenizer.special_tokens_map.items()})

    app.include_router(guarded)

    @app.exception_handler(ApiError)
    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: ApiError | HTTPException) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, _no_route(request) if error.status_code == 404 else error.detail)
        return _respond(error.body, error.status)

    return app


class _Exchange:
    """One request's jobs in the engine. They are cancelled when the client leaves or one of them fails."""

    def __init__(
        self, request: Request, rows: Sequence[Any], engine: Engine, on_first: Callable[[float], None]
    ) -> None:
        self._loop, self._state, self._on_first = asyncio.get_running_loop(), request.state, on_first
        self._events: asyncio.Queue[Event | ApiError] = asyncio.Queue()
        self.jobs = [Job(index, row, self._emit) for index, row in enumerate(rows)]
        engine.submit(self.jobs)
        self._watcher = asyncio.create_task(self._watch(request))

    async def chunks(self, reply: Reply) -> AsyncIterator[Json]:
        try:
            unfinished, is_first = len(self.jobs), True
            while unfinished:
                event = await self._events.get()
                if isinstance(event, ApiError):
                    self._state.status = event.status
                    raise event
                if is_first:
                    self._on_first(time.monotonic() - self._state.began)
                is_first = False
                unfinished -= event.piece.finish_reason is not None
                # A scored prompt brings all its tokens in one event, and spelling them would hold up other clients.
                for chunk in reply.add(event) if len(event.scores) <= 1 else await asyncio.to_thread(reply.add, event):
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
            job.is_cancelled, job.emit, job.body, job.waits_for = (
                True,
                lambda _: None,
                None,
                None,
            )  # No cycle keeps them.


async def _server_sent(chunks: AsyncIterator[Json], reply: Reply, include_usage: bool) -> AsyncIterator[str]:
    try:
        async for chunk in chunks:
            yield f"data: {json.dumps(chunk)}\n\n"
        if include_usage:
            yield f"data: {json.dumps(reply.usage_chunk())}\n\n"
    except ApiError as error:
        yield f"data: {json.dumps(error.body)}\n\n"
    yield "data: [DONE]\n\n"


async def _kept_alive(lines: AsyncIterator[str]) -> AsyncIterator[str]:
    """While a long prompt is read, comments tell clients and proxies that the stream is alive."""
    while True:
        line = asyncio.ensure_future(anext(lines, None))
        try:
            while not (await asyncio.wait([line], timeout=KEEP_ALIVE_SECONDS))[0]:
                yield ": reading\n\n"
        finally:
            line.cancel()
        if (text := line.result()) is None:
            return
        yield text


def _no_route(request: Request) -> str:
    path = request.url.path
    is_about_text = path.endswith("/completions") and "/chat/" not in path
    return f"this server has no route {path}; use {'/v1/completions' if is_about_text else '/v1/chat/completions'}"


def _respond(body: Json, status: int = 200) -> Response:
    """As ASCII, since a message may quote a lone surrogate."""
    return Response(json.dumps(body), status, media_type="application/json")

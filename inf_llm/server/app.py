"""The HTTP routes."""

from __future__ import annotations

import asyncio
import hashlib
import json
import secrets
import time
from collections.abc import Sequence
from typing import cast

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from transformers import PreTrainedTokenizerBase

from ..generation.running_batch import check_ids
from ..hf.text.chat_template import Arguments
from ..storage.json_files import Json
from .bodies import read_json
from .engine import Engine
from .errors import ApiError
from .exchange import Exchange, kept_alive, server_sent
from .intake import Intake, refusing
from .logprobs import Speller
from .metrics import Metrics, Recorder
from .replies import Reply
from .schemas import Chat, Completion, Detokenize, TokenizeChat, TokenizeText, parse


def create_app(
    engine: Engine,
    tokenizer: PreTrainedTokenizerBase,
    model_name: str,
    api_key: str | None = None,
    origins: Sequence[str] = (),
    template_arguments: Arguments | None = None,
) -> FastAPI:
    routes = _Routes(engine, tokenizer, model_name, template_arguments or {})
    app = FastAPI(openapi_url=None, exception_handlers={ApiError: _refuse, HTTPException: _refuse})
    if origins:
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    app.add_middleware(Recorder, metrics=routes.metrics)

    async def authorise(request: Request) -> None:
        given = request.headers.get("authorization", "").encode("latin-1")
        if api_key and not secrets.compare_digest(given, f"Bearer {api_key}".encode()):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    guarded = APIRouter(dependencies=[Depends(authorise)])
    guarded.get("/metrics")(routes.prometheus)
    guarded.get("/v1/models")(routes.models)
    guarded.get("/v1/models/{name:path}")(routes.one_model)
    guarded.post("/v1/chat/completions")(routes.chat)
    guarded.post("/v1/completions")(routes.completions)
    guarded.post("/tokenize")(routes.tokenize)
    guarded.post("/detokenize")(routes.detokenize)
    guarded.get("/tokenizer_info")(routes.tokenizer_info)
    app.get("/health")(routes.health)
    app.include_router(guarded)
    return app


class _Routes:
    def __init__(
        self, engine: Engine, tokenizer: PreTrainedTokenizerBase, model_name: str, arguments: Arguments
    ) -> None:
        self.metrics = Metrics(engine)
        self._engine = engine
        self._limits = engine.limits
        self._tokenizer = tokenizer
        self._intake = Intake(engine, tokenizer, arguments)
        self._speller = Speller(tokenizer)
        self._name = model_name
        self._model = {
            "id": model_name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "inf_llm",
            "max_model_len": engine.limits.max_tokens,
        }

    async def health(self) -> Response:
        status = self._engine.status
        return _respond({"status": status, **self._engine.load}, 200 if status == "ok" else 503)

    async def prometheus(self) -> Response:
        page, media_type = self.metrics.exposition()
        return Response(page, media_type=media_type)

    async def models(self) -> Response:
        return _respond({"object": "list", "data": [self._model]})

    async def one_model(self, name: str) -> Response:
        if name != self._name:
            raise ApiError(404, f"this server has only the model {self._name!r}", "model", "model_not_found")
        return _respond(self._model)

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, Chat)

    async def completions(self, request: Request) -> Response:
        return await self._answer(request, Completion)

    async def tokenize(self, request: Request) -> Response:
        given = await read_json(request, self._limits)
        is_chat = isinstance(given, dict) and given.get("messages")
        body = parse(TokenizeChat, given) if is_chat else parse(TokenizeText, given)
        ids = await asyncio.to_thread(self._intake.tokens, body)
        names = self._tokenizer.convert_ids_to_tokens(ids) if body.return_token_strs else None
        limit = self._limits.max_tokens
        return _respond({"count": len(ids), "max_model_len": limit, "tokens": ids, "token_strs": names})

    async def detokenize(self, request: Request) -> Response:
        body = parse(Detokenize, await read_json(request, self._limits))
        with refusing():
            ids = check_ids(body.tokens, self._engine.runner.vocab_size)
        return _respond({"prompt": await asyncio.to_thread(self._speller.decode, ids)})

    async def tokenizer_info(self) -> Response:
        tokenizer = self._tokenizer
        info = {"tokenizer_class": type(tokenizer).__name__, "chat_template": tokenizer.chat_template}
        return _respond(info | {name: str(token) for name, token in tokenizer.special_tokens_map.items()})

    async def _answer(self, request: Request, schema: type[Chat] | type[Completion]) -> Response:
        given = await read_json(request, self._limits)
        body: Chat | Completion = await asyncio.to_thread(parse, schema, given)
        request.state.sender = _sender(request, cast(Json, given))
        rows = await asyncio.to_thread(self._intake.requests, body)
        exchange = Exchange(request, rows, self._engine, self.metrics.first_token.observe)
        reply = Reply(body, exchange.jobs, self._name, self._speller)
        request.state.reply = reply
        if body.stream:
            chunks = server_sent(exchange.chunks(reply), reply, body.stream_options.include_usage)
            return StreamingResponse(kept_alive(chunks), media_type="text/event-stream")
        async for _ in exchange.chunks(reply):
            pass
        return _respond(reply.whole())


def _sender(request: Request, body: Json) -> str:
    """All that tells one client from another."""
    names = [body.get(field) for field in ("user", "safety_identifier", "prompt_cache_key")]
    return hashlib.sha256(json.dumps([request.client and request.client.host, *names]).encode()).hexdigest()


async def _refuse(request: Request, error: ApiError | HTTPException) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, _no_route(request) if error.status_code == 404 else error.detail)
    return _respond(error.body, error.status)


def _no_route(request: Request) -> str:
    path = request.url.path
    is_about_text = path.endswith("/completions") and "/chat/" not in path
    return f"this server has no route {path}; use {'/v1/completions' if is_about_text else '/v1/chat/completions'}"


def _respond(body: Json, status: int = 200) -> Response:
    """As ASCII, since a message may quote a lone surrogate."""
    return Response(json.dumps(body), status, media_type="application/json")

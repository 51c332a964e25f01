"""The HTTP routes."""

from __future__ import annotations

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import cast

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException
from transformers import PreTrainedTokenizerBase

from ...generation.running_batch import check_ids
from ...hf.text.chat_template import Arguments, can_think
from ...storage.json_files import Json
from .bodies import read_json
from .callers import Caller, key_of
from .engine import Engine, Job
from .errors import ApiError
from .exchange import Exchange
from .history import mended
from .intake import Intake, refusing
from .metrics import Metrics, Recorder
from .protocols.completions import CompletionReply
from .protocols.logprobs import Speller
from .protocols.messages import MessagesReply
from .protocols.messages_request import Counted, Messages
from .protocols.messages_request import Translation as FromMessages
from .protocols.reply import Reply
from .protocols.response_store import ResponseStore
from .protocols.responses import ResponsesReply
from .protocols.responses_request import Responses
from .protocols.responses_request import Translation as FromResponses
from .schemas import Body, Chat, Completion, Detokenize, TokenizeChat, TokenizeText, parse

_GENERATING = ("/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses")


def create_app(
    engine: Engine,
    tokenizer: PreTrainedTokenizerBase,
    model_name: str,
    api_keys: Sequence[str] = (),
    origins: Sequence[str] = (),
    template_arguments: Arguments | None = None,
) -> FastAPI:
    routes = _Routes(engine, tokenizer, model_name, template_arguments or {})
    app = FastAPI(openapi_url=None, exception_handlers={ApiError: _refuse, HTTPException: _refuse})
    if origins:
        methods = ["GET", "POST", "DELETE"]
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=methods, allow_headers=["*"])
    app.add_middleware(Recorder, metrics=routes.metrics)

    async def authorise(request: Request) -> None:
        request.state.key = key_of(request, api_keys)

    guarded = APIRouter(dependencies=[Depends(authorise)])
    guarded.get("/metrics")(routes.prometheus)
    for path in ("/v1/models", "/v1/models/", "/models", "/models/"):
        guarded.get(path)(routes.models)
    guarded.get("/v1/models/{name:path}")(routes.one_model)
    guarded.post("/v1/chat/completions")(routes.chat)
    guarded.post("/v1/completions")(routes.completions)
    guarded.post("/v1/messages")(routes.messages)
    guarded.post("/v1/messages/count_tokens")(routes.count_tokens)
    guarded.post("/v1/responses")(routes.responses)
    guarded.get("/v1/responses/{name}")(routes.stored_response)
    guarded.delete("/v1/responses/{name}")(routes.delete_response)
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
        self._model = _described(model_name, engine.limits.max_tokens)
        self._stores: Mapping[str, ResponseStore] = defaultdict(
            lambda: ResponseStore(engine.limits.stored_response_bytes)
        )

    async def health(self) -> Response:
        status = self._engine.status
        return _respond({"status": status, **self._engine.load}, 200 if status == "ok" else 503)

    async def prometheus(self) -> Response:
        page, media_type = self.metrics.exposition()
        return Response(page, media_type=media_type)

    async def models(self) -> Response:
        paging = {"has_more": False, "first_id": self._name, "last_id": self._name}
        return _respond({"object": "list", "data": [self._model], **paging})

    async def one_model(self, name: str) -> Response:
        if name != self._name:
            raise ApiError(404, f"this server has only the model {self._name!r}", "model", "model_not_found")
        return _respond(self._model)

    async def chat(self, request: Request) -> Response:
        return await self._complete(request, Chat)

    async def completions(self, request: Request) -> Response:
        return await self._complete(request, Completion)

    async def messages(self, request: Request) -> Response:
        body = await self._read(request, Messages)
        translation = FromMessages(body, can_think(self._tokenizer))
        chat = await asyncio.to_thread(translation.chat)
        return await self._answer(request, chat, lambda jobs: MessagesReply(jobs, body, translation, self._name))

    async def count_tokens(self, request: Request) -> Response:
        body = await self._read(request, Counted)
        chat = await asyncio.to_thread(FromMessages(body, can_think(self._tokenizer)).chat)
        return _respond({"input_tokens": len(await asyncio.to_thread(self._intake.tokens, chat))})

    async def responses(self, request: Request) -> Response:
        body = await self._read(request, Responses)
        store = self._stores[request.state.key]
        items = store.items_for(body)
        translation = FromResponses(body, items)
        chat = await asyncio.to_thread(translation.chat)
        keep = partial(store.add, given=items)
        return await self._answer(request, chat, lambda jobs: ResponsesReply(jobs, body, translation, self._name, keep))

    async def stored_response(self, request: Request, name: str) -> Response:
        if request.query_params.get("stream") == "true":
            raise ApiError(400, "a stored response cannot be streamed", "stream")
        return _respond(self._stores[request.state.key].get(name))

    async def delete_response(self, request: Request, name: str) -> Response:
        self._stores[request.state.key].delete(name)
        return _respond({"id": name, "object": "response", "deleted": True})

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

    async def _read(self, request: Request, schema: type[Body]) -> Body:
        given = await read_json(request, self._limits)
        request.state.caller = Caller.of(request, cast(Json, given) if isinstance(given, dict) else {})
        with refusing():
            return await asyncio.to_thread(lambda: parse(schema, given if schema is Completion else mended(given)))

    async def _complete(self, request: Request, schema: type[Chat] | type[Completion]) -> Response:
        body: Chat | Completion = await self._read(request, schema)
        return await self._answer(request, body, lambda jobs: CompletionReply(jobs, body, self._name, self._speller))

    async def _answer(
        self, request: Request, body: Chat | Completion, reply_to: Callable[[Sequence[Job]], Reply]
    ) -> Response:
        rows = await asyncio.to_thread(self._intake.requests, body)
        exchange = Exchange(request, rows, self._engine, self.metrics.first_token.observe)
        reply = request.state.reply = reply_to(exchange.jobs)
        if body.stream:
            return exchange.stream(reply)
        async for _ in exchange.chunks(reply):
            pass
        return _respond(reply.whole())


def _described(name: str, max_tokens: int) -> Json:
    """With the fields of both OpenAI and Anthropic."""
    now = int(time.time())
    return {
        "id": name,
        "object": "model",
        "created": now,
        "owned_by": "inf_llm",
        "max_model_len": max_tokens,
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(now, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": max_tokens,
    }


async def _refuse(request: Request, error: ApiError | HTTPException) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, _no_route(request.url.path) if error.status_code == 404 else error.detail)
    is_anthropics = request.url.path.startswith("/v1/messages") or "anthropic-version" in request.headers
    return _respond(error.for_anthropic if is_anthropics else error.for_openai, error.status)


def _no_route(path: str) -> str:
    if meant := next((route for route in _GENERATING if path.rstrip("/").endswith(route.removeprefix("/v1"))), None):
        return f"this server has no route {path}; use {meant}"
    return f"this server has no route {path}; it only generates text, at {', '.join(_GENERATING)}"


def _respond(body: Json, status: int = 200) -> Response:
    """As ASCII, since a message may quote a lone surrogate."""
    return Response(json.dumps(body), status, media_type="application/json")

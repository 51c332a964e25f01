"""What the server reports of itself: Prometheus metrics, and a line for each request. Neither has a user's text."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from urllib.parse import quote

import psutil
import torch
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...system.extras import require
from .engine import Engine

request_log = logging.getLogger("inf_llm.requests")
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self._prometheus = prometheus = require("prometheus_client", "serve")
        self._registry = prometheus.CollectorRegistry()
        ours = {"namespace": "inf_llm", "registry": self._registry}
        for name, meaning, read in (
            ("sequences_running", "Sequences that have been admitted", lambda: engine.load["running"]),
            ("sequences_waiting", "Sequences in the queue", lambda: engine.load["waiting"]),
            (
                "prefix_cache_bytes",
                "The memory of cached prefixes and pieces, in sixteenths of its limit",
                lambda: _cache_size(engine),
            ),
            ("host_memory_bytes", "The process's resident memory", lambda: psutil.Process().memory_info().rss),
            ("device_memory_bytes", "Memory in use on GPUs", _device_memory),
        ):
            prometheus.Gauge(name, meaning, **ours).set_function(read)
        self._tokens = {
            kind: prometheus.Counter(f"{kind}_tokens", meaning, **ours)
            for kind, meaning in (
                ("prompt", "Tokens of prompts"),
                ("cached", "Tokens of prompts that the prefix cache had"),
                ("reused", "Those, and tokens in pieces that a client with a name had sent before"),
                ("read", "The other tokens of prompts that were read"),
                ("completion", "Tokens generated"),
            )
        }
        self._requests = prometheus.Counter("requests", "Requests that have ended", ["route", "status"], **ours)
        self.first_token = prometheus.Histogram(
            "time_to_first_token_seconds", "From a request's arrival", buckets=_SECONDS, **ours
        )

    def exposition(self) -> tuple[bytes, str]:
        """The page, and its media type."""
        return self._prometheus.generate_latest(self._registry), self._prometheus.CONTENT_TYPE_LATEST

    def record(self, route: str, status: int, tokens: Mapping[str, int]) -> None:
        self._requests.labels(route, status).inc()
        for kind, count in tokens.items():
            self._tokens[kind].inc(count)


class Recorder:
    """Middleware. A route leaves its `reply` in the request's state, and the `status` of an error within a stream."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        state = scope.setdefault("state", {})
        state["began"] = time.monotonic()

        async def note_status(message: Message) -> None:
            state.setdefault("status", message.get("status"))
            await send(message)

        try:
            await self._app(scope, receive, note_status)
        finally:
            route = getattr(scope.get("route"), "path", None)
            status = state.get("status") or 500
            reply = state.get("reply")
            seconds = time.monotonic() - state["began"]
            self._metrics.record(route or "(no route)", status, reply.tokens | reply.own_work if reply else {})
            tokens = reply.tokens | reply.true_work if reply else {}
            counts = "".join(f" {kind}_tokens={count}" for kind, count in tokens.items())
            request_log.info(
                "%s %s %d %.3fs%s", scope["method"][:16], route or quote(scope["path"][:200]), status, seconds, counts
            )


def _cache_size(engine: Engine) -> int:
    """Its exact growth would tell a client how much of a prompt another has sent."""
    step = engine.limits.prefix_cache_bytes // 16 or 1
    return -(-engine.recall.pieces.room.nbytes // step) * step


def _device_memory() -> int:
    return sum(map(torch.cuda.memory_allocated, range(torch.cuda.device_count()))) if torch.cuda.is_initialized() else 0

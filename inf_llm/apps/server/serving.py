"""Runs the app until a signal comes, and then lets the requests in flight end."""

from __future__ import annotations

import socket
import sys

import uvicorn
from fastapi import FastAPI

from .engine import Engine

_LAST_WORDS = 5  # Seconds in which to send the errors of requests that did not end in time.


class _DrainingServer(uvicorn.Server):
    def __init__(self, app: FastAPI, engine: Engine, seconds: int) -> None:
        super().__init__(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=seconds + _LAST_WORDS))
        self._engine = engine
        self._seconds = seconds

    def handle_exit(self, sig: int, frame: object) -> None:
        """A second signal waits for nothing."""
        self._engine.drain(0 if self.should_exit else self._seconds)
        self.should_exit = True


def serve(app: FastAPI, engine: Engine, listener: socket.socket, drain_seconds: int) -> None:
    # The worker gives up the interpreter at each operator. By default it would wait 5 ms each time to get it back.
    sys.setswitchinterval(2e-5)
    _DrainingServer(app, engine, drain_seconds).run([listener])

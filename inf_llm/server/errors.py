"""Errors in OpenAI's shape."""

from __future__ import annotations

_KINDS = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = _KINDS.get(status, "invalid_request_error")
        self.status = status
        self.body = {"error": {"message": message[:2000], "type": kind, "param": param, "code": code}}

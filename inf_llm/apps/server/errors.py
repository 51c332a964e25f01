"""Errors, in each protocol's shape."""

from __future__ import annotations

from ...storage.json_files import Json

TOO_LONG = "context_length_exceeded"
_OPENAI_KINDS = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_KINDS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message[:2000])
        self.status = status
        self.param = param
        self.code = code

    @property
    def for_openai(self) -> Json:
        kind = _OPENAI_KINDS.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @property
    def for_anthropic(self) -> Json:
        """Its clients tell by the first words that they should shorten their history."""
        message = f"prompt is too long: {self}" if self.code == TOO_LONG else str(self)
        kind = _ANTHROPIC_KINDS.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}


def unsupported(what: str, param: str | None = None) -> ApiError:
    return ApiError(400, f"{what} is not supported", param, "unsupported_parameter")

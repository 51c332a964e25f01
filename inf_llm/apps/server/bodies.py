"""Reads a request's JSON, within limits that are checked before any object is built."""

from __future__ import annotations

import asyncio
import json
import re

from starlette.requests import ClientDisconnect, Request

from .engine import Limits
from .errors import ApiError

CLIENT_LEFT = 499
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


async def read_json(request: Request, limits: Limits) -> object:
    # A web page can post other types to a local server without asking; for this one the browser asks first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "the Content-Type must be application/json")
    too_large = ApiError(413, f"the body is larger than this server's limit of {limits.max_body_bytes:,} bytes")
    if int(request.headers.get("content-length", 0)) > limits.max_body_bytes:
        raise too_large
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > limits.max_body_bytes:
                raise too_large
    except ClientDisconnect as error:
        raise ApiError(CLIENT_LEFT, "the client left") from error
    return await asyncio.to_thread(_parse, body, limits.max_request_tokens)


def _parse(body: bytearray, max_values: int) -> object:
    def separators(text: bytes | bytearray) -> int:
        return sum(map(text.count, (b",", b"[", b"{")))

    if separators(body) > max_values and separators(_STRING.sub(b"", body, 2 * max_values)) > max_values:
        raise ApiError(400, f"the body has more than this server's limit of {max_values:,} ids or other values")
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from error

"""Who is calling, as far as a request tells."""

from __future__ import annotations

import hashlib
import json
import secrets
from collections.abc import Sequence
from typing import NamedTuple

from starlette.requests import Request

from ...storage.json_files import Json
from .errors import ApiError


class Caller(NamedTuple):
    """Only callers of one `realm` share what has been read. `name` is all else that tells them apart.

    One that `is_named` has given a name of its own. Any other may be several people behind one address.
    """

    realm: bytes = b""
    name: bytes = b""
    is_named: bool = False

    @classmethod
    def of(cls, request: Request, body: Json) -> Caller:
        metadata = body.get("metadata")
        names = [body.get(field) for field in ("user", "safety_identifier", "prompt_cache_key", "promptCacheKey")]
        names.append(metadata.get("user_id") if isinstance(metadata, dict) else None)
        hidden = (request.state.key, body.get("cache_salt"))
        return cls(
            realm=_digest(*hidden) if any(hidden) else b"",
            name=_digest(request.client and request.client.host, names),
            is_named=any(names),
        )


def key_of(request: Request, keys: Sequence[str]) -> str:
    """Which of the server's keys it has, sent in OpenAI's way or in Anthropic's; empty if the server has none."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    given = [token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
    for key in keys:
        if any(secrets.compare_digest(each.encode("latin-1"), key.encode()) for each in given):
            return key
    if keys:
        raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
    return ""


def _digest(*values: object) -> bytes:
    return hashlib.sha256(json.dumps(values).encode()).digest()

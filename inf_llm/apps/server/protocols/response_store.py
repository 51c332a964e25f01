"""The responses that `previous_response_id` can name. They are kept in memory only."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

from ....storage.json_files import Json
from ..errors import ApiError
from ..history import mended
from .responses_request import Item, Responses

_ITEM_BYTES = 1000  # That an item takes besides its text.


class _Stored(NamedTuple):
    """`items` are all that came before it, and then its own output."""

    response: Json
    items: Sequence[Item]
    size: int


class ResponseStore:
    """One key's. Beyond its limit, the response that was used longest ago is dropped."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._stored: dict[str, _Stored] = {}  # The oldest first.
        self._nbytes = 0

    def items_for(self, body: Responses) -> list[Item]:
        earlier = (
            self._used(body.previous_response_id, "previous_response_id").items if body.previous_response_id else ()
        )
        return [*earlier, *(self._item(item.id) if item.kind == "item_reference" else item for item in body.items)]

    def add(self, response: Json, given: Sequence[Item]) -> None:
        items = [*given, *map(Item.model_validate, mended(response["output"]))]
        size = len(json.dumps(response)) + sum(_ITEM_BYTES + len(item.model_dump_json()) for item in items)
        if size > self._max_bytes:
            return
        self._stored[response["id"]] = _Stored(response, items, size)
        self._nbytes += size
        while self._nbytes > self._max_bytes:
            self.delete(next(iter(self._stored)))

    def get(self, name: str) -> Json:
        return self._used(name, None).response

    def delete(self, name: str) -> None:
        self._nbytes -= self._used(name, None).size
        del self._stored[name]

    def _used(self, name: str, param: str | None) -> _Stored:
        if name not in self._stored:
            code = param and "previous_response_not_found"
            raise ApiError(400 if param else 404, f"the response {name!r} is not stored, or no longer", param, code)
        self._stored[name] = self._stored.pop(name)
        return self._stored[name]

    def _item(self, name: str) -> Item:
        for stored in reversed(self._stored.values()):
            for item in stored.items[-len(stored.response["output"]) :]:
                if item.id == name:
                    return item
        raise ApiError(400, f"the item {name!r} is not stored, or no longer", "input")

"""The beginnings of recent prompts, so that a repeated one is read once."""

from __future__ import annotations

import math
import time
from array import array
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...attention.steps import closing_length
from ...chat_format.prompts import common_start
from ...generation.context import Context
from ...pieces.room import Room
from ...rows.holdings import holdings_of
from ...settings.limits import TEXT_BYTES
from .callers import Caller
from .receipts import Receipts

_NEIGHBOURS = 4  # On each side. The nearest shares the most, but a recurrent state cannot be cut back to any place.
_ANYONE = Caller()


class Hit(NamedTuple):
    """The client may be told only of the tokens that were its `own`."""

    context: Context
    own: int = 0


@dataclass(eq=False)
class _Entry:
    realm: bytes
    context: Context
    holdings: Mapping[Hashable, int]


def _order(entry: _Entry) -> tuple[bytes, array[int]]:
    return entry.realm, entry.context.tokens


class PrefixCache:
    """A Tenant of the `room`. What entries share is counted once in `nbytes`.

    They are kept in the order of their tokens, so those that begin as a prompt does lie around its place.
    """

    def __init__(self, empty: Context, room: Room) -> None:
        self._empty = empty
        self._room = room
        self._closing = closing_length(empty.history.store.config)
        self.clear()
        room.tenants.add(self)

    @property
    def oldest_use(self) -> float:
        return next(iter(self._by_age.values()), math.inf)

    def evict(self) -> None:
        self._remove(next(iter(self._by_age)))

    def clear(self) -> None:
        self.nbytes = 0
        self._sorted: list[_Entry] = []
        self._by_age: dict[_Entry, float] = {}  # When each was last used; the oldest first.
        self._holders: Counter[Hashable] = Counter()
        self._receipts = Receipts(self._room.limit)

    def find(self, ids: Sequence[int], caller: Caller = _ANYONE) -> Hit:
        """The longest known beginning of `ids`. The question at the end is always left to read, for its lookups."""
        body = array("i", ids[: max(len(ids) - self._closing, 0)])
        shared = {entry: entry.context.history.nearest_stop(n) for entry, n in self._near(body, caller).items()}
        best = max(shared, key=shared.__getitem__, default=None)
        if best is None or not shared[best]:
            return Hit(self._empty)
        del self._by_age[best]
        self._by_age[best] = time.monotonic()
        own = min(self._receipts.longest(caller, array("i", ids)), len(body))
        return Hit(best.context.head(shared[best]), own)

    def add(self, context: Context, caller: Caller = _ANYONE) -> None:
        entry = _Entry(caller.realm, context, {**holdings_of(context.history), id(context): 4 * len(context)})
        size = sum(entry.holdings.values())
        if size > self._most_for(context) or not len(context):
            return
        self._receipts.add(caller, context.tokens[: self._reusable(context)], size)
        for earlier, shared in self._near(context.tokens, caller).items():
            if context.history.can_truncate(shared) and self._adds_little(earlier.context, shared):
                self._remove(earlier)
        self._insert(entry)
        self._room.shrink_to(self._room.limit)

    def _most_for(self, context: Context) -> int:
        """It must not push out its own pieces, which serve the same prompt and any edit of it too."""
        row = context.history
        is_in_pieces = row.store.reads_pieces and row.way.stores_text and not row.way.is_exact
        has_pieces_here = is_in_pieces and len(self._room.tenants) > 1
        return self._room.limit // 2 if has_pieces_here else self._room.limit

    def _near(self, tokens: array[int], caller: Caller) -> dict[_Entry, int]:
        """Each with how many tokens it shares."""
        place = bisect_left(self._sorted, (caller.realm, tokens), key=_order)
        near = self._sorted[max(place - _NEIGHBOURS, 0) : place + _NEIGHBOURS]
        return {entry: common_start(entry.context.tokens, tokens) for entry in near if entry.realm == caller.realm}

    def _reusable(self, context: Context) -> int:
        """With a view the context is a whole prompt, and the question at its end is never reused."""
        return len(context) - self._closing * context.history.way.searches

    def _adds_little(self, earlier: Context, shared: int) -> bool:
        """Whether the rest of it is of no use, or is smaller than its own copy of the shared text."""
        history = earlier.history
        per_token = history.store.bytes_per_token if history.way.stores_text else TEXT_BYTES
        has_a_copy = history.index.num_blocks > 0 and (len(earlier) - shared) * per_token < shared * TEXT_BYTES / 2
        return has_a_copy or self._reusable(earlier) <= shared

    def _insert(self, entry: _Entry) -> None:
        insort(self._sorted, entry, key=_order)
        self._by_age[entry] = time.monotonic()
        self.nbytes += sum(size for part, size in entry.holdings.items() if part not in self._holders)
        self._holders.update(entry.holdings.keys())

    def _remove(self, entry: _Entry) -> None:
        self._sorted.remove(entry)
        del self._by_age[entry]
        for part, size in entry.holdings.items():
            self._holders[part] -= 1
            if not self._holders[part]:
                del self._holders[part]
                self.nbytes -= size

"""The beginnings of recent prompts, so that a repeated one is read once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..attention.steps import closing_length
from ..chat_format.prompts import common_start
from ..generation.context import Context

_MOST_RECEIPTS = 64  # Of an entry.


class Hit(NamedTuple):
    """The client may be told only of the tokens that were its `own`."""

    context: Context
    own: int = 0


class _Receipt(NamedTuple):
    """A `sender` has stored the first `length` tokens of an entry."""

    sender: str
    length: int


class _Entry(NamedTuple):
    size: int
    receipts: Sequence[_Receipt]


class PrefixCache:
    """Evicts the entry used longest ago. Pages that entries share are counted for each, so the limit is safe."""

    def __init__(self, empty: Context, max_bytes: int) -> None:
        self._empty = empty
        self._max_bytes = max_bytes
        self._entries: dict[Context, _Entry] = {}  # The oldest first.

    @property
    def nbytes(self) -> int:
        return sum(entry.size for entry in self._entries.copy().values())

    def find(self, ids: Sequence[int], sender: str = "") -> Hit:
        """The longest known beginning of `ids`. The question at the end is always left to read, for its lookups.

        Its own tokens are those of an earlier beginning that it repeats whole. Senders cannot always be told apart, and
        a count of a part would let one spell out another's prompt, token by token.
        """
        body = ids[: max(len(ids) - closing_length(self._empty.history.store.config), 0)]
        alike = {context: common_start(context.ids, body) for context in self._entries}
        shared = {context: context.history.nearest_stop(length) for context, length in alike.items()}
        best = max(shared, key=shared.__getitem__, default=None)
        if best is None or not shared[best]:
            return Hit(self._empty)
        own = (
            receipt.length
            for context, entry in self._entries.items()
            for receipt in entry.receipts
            if receipt.sender == sender and receipt.length <= shared[context]
        )
        hit = Hit(best.head(shared[best]), max(own, default=0))
        self._entries[best] = self._entries.pop(best)
        return hit

    def clear(self) -> None:
        self._entries = {}

    def add(self, context: Context, sender: str = "") -> None:
        """With a view the context is a whole prompt, whose end is never reused, and so is left out of its receipt."""
        size = context.stats().bytes
        if size > self._max_bytes or not context.ids:
            return
        receipts: list[_Receipt] = []
        for earlier in list(self._entries):
            if context.ids[: len(earlier)] == earlier.ids and context.history.can_truncate(len(earlier)):
                receipts += self._entries.pop(earlier).receipts
        config = context.history.store.config
        length = len(context) - closing_length(config) if config.has_view(len(context)) else len(context)
        self._entries[context] = _Entry(size, [*receipts, _Receipt(sender, length)][-_MOST_RECEIPTS:])
        while self.nbytes > self._max_bytes:
            del self._entries[next(iter(self._entries))]

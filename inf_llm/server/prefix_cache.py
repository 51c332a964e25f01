"""The beginnings of recent prompts, so that a repeated one is read once."""

from __future__ import annotations

from collections.abc import Sequence

from ..attention.steps import closing_length
from ..generation.context import Context
from ..generation.prompts import common_start


class PrefixCache:
    """Evicts the entry used longest ago. Pages that entries share are counted for each, so the limit is safe."""

    def __init__(self, empty: Context, max_bytes: int) -> None:
        self._empty = empty
        self._max_bytes = max_bytes
        self._entries: dict[Context, int] = {}  # With their sizes, oldest first.

    @property
    def nbytes(self) -> int:
        return sum(self._entries.copy().values())

    def find(self, ids: Sequence[int]) -> Context:
        """The longest known beginning of `ids`. The question at the end is always left to read, for its lookups."""
        body = ids[: max(len(ids) - closing_length(self._empty.history.store.config), 0)]
        shared = {entry: entry.history.nearest_stop(common_start(entry.ids, body)) for entry in self._entries}
        usable = [entry for entry, length in shared.items() if length]
        if not usable:
            return self._empty
        best = max(usable, key=shared.__getitem__)
        self._entries[best] = self._entries.pop(best)
        return best.head(shared[best])

    def clear(self) -> None:
        self._entries = {}

    def add(self, context: Context) -> None:
        size = context.stats().bytes
        if size > self._max_bytes or not context.ids:
            return
        for entry in list(self._entries):
            if context.ids[: len(entry)] == entry.ids and context.history.can_truncate(len(entry)):
                del self._entries[entry]
        self._entries[context] = size
        while self.nbytes > self._max_bytes:
            del self._entries[next(iter(self._entries))]

"""Where one row's tokens lie, in every layer of a pool."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from .pool import Pool


class PageTable:
    """Sink pages, then a page for each block. The first page starts `skip` tokens in, so the sinks end at an edge.

    A page that is shared never changes: a table that has to write there takes a copy first.
    """

    def __init__(self, pool: Pool, has_sinks: bool = True) -> None:
        self.pool = pool
        self.slots: list[int] = []
        self.length = 0
        self.dropped = 0  # Blocks let go, directly after the sinks.
        self._size = pool.config.block_size
        self.skip = -pool.config.n_init % self._size * has_sinks
        self.sink_pages = (pool.config.n_init + self.skip) // self._size * has_sinks
        self.passages: PageTable | None = None  # Transient pages, which are seen just before token `cut`.
        self.cut = 0
        weakref.finalize(self, pool.release, self.slots).atexit = False

    def fork(self) -> PageTable:
        twin = PageTable(self.pool, bool(self.sink_pages))
        twin.passages, twin.cut = self.passages and self.passages.fork(), self.cut
        with self.pool:
            self.pool.slots.share(self.slots)
            twin.slots[:], twin.length, twin.dropped = self.slots, self.length, self.dropped
        return twin

    def place(self, token: int) -> int:
        """Counted from the start of the first page."""
        return self.skip + token - self.dropped * self._size

    def pages_for(self, length: int) -> int:
        return -(-self.place(length) // self._size) if length else 0

    def view(self, first_block: int, gap: int, length: int, transient: int) -> tuple[list[int], int]:
        """Slots and their count of keys: sinks, `gap` blocks to come, the window up to `length`, `transient` tokens."""
        first = self.sink_pages + first_block - self.dropped
        window = self.slots[first : self.pages_for(length)]
        if self.passages:
            at = max(self.pages_for(self.cut) - first, 0)
            window[at:at] = self.passages.slots[: self.passages.pages_for(transient)]
        return self.slots[: self.sink_pages] + [0] * gap + window, length - (first_block - gap) * self._size + transient

    def blocks(self, stop: int, start: int = 0) -> list[int]:
        return self.slots[self.sink_pages + start - self.dropped : self.sink_pages + stop - self.dropped]

    def drop_blocks(self, count: int) -> None:
        """Let go of the row's first `count` blocks."""
        if count > self.dropped:
            self._release(slice(self.sink_pages, self.sink_pages + count - self.dropped))
            self.dropped = count

    def truncate(self, length: int) -> None:
        self._release(slice(self.pages_for(length), None))
        self.length, self.dropped = length, self.dropped if length else 0

    def _release(self, pages: slice) -> None:
        slots = self.slots[pages]
        del self.slots[pages]
        self.pool.release(slots)


def extend(tables: Sequence[PageTable], counts: Sequence[int], upcoming: int = 0) -> list[list[int]]:
    """Give each table pages for `count` more tokens, and return those tokens' places in the pool.

    `upcoming` counts the tokens that later passes will bring, so that the pool grows only once.
    """
    pool = tables[0].pool
    size, growing = pool.config.block_size, [pair for pair in zip(tables, counts, strict=True) if pair[1]]
    shared = [t for t, _ in growing if t.length and t.place(t.length) % size and pool.slots.users[t.slots[-1]] > 1]
    missing = sum(table.pages_for(table.length + count) - len(table.slots) for table, count in growing)
    pool.reserve(len(shared) + missing + upcoming // size * pool.config.keeps_blocks, len(tables))
    if shared:
        originals, copies = [table.slots[-1] for table in shared], pool.slots.take(len(shared))
        for table, slot in zip(shared, copies, strict=True):
            table.slots[-1] = slot
        pool.release(originals)
        for layer in pool.layers.values():
            layer.restore(copies, layer.export(originals, layer.device))
    places = []
    for table, count in zip(tables, counts, strict=True):
        first, table.length = table.place(table.length), table.length + count
        table.slots += pool.slots.take(table.pages_for(table.length) - len(table.slots))
        places.append([table.slots[at // size] * size + at % size for at in range(first, first + count)])
    return places

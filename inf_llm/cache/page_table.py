"""Where one row's tokens lie, in every layer of a pool."""

from __future__ import annotations

import weakref
from bisect import bisect_left
from collections.abc import Sequence

from .pool import Pool


class PageTable:
    """Sink pages, then a page for each block. The first page starts `skip` tokens in, so the sinks end at an edge.

    A page that is shared never changes: a table that has to write there takes a copy first.

    A table with a `lender` retrieves that one's blocks, `borrowed` at a time, and always sees all of its own pages.
    The blocks that are `pinned` stay in sight when they leave the window. A table that `is_scratch` is read only to be
    copied from, so it drops no block, and none of its pages is indexed for lookups.
    """

    def __init__(self, pool: Pool, is_scratch: bool = False) -> None:
        self.pool = pool
        self.is_scratch = is_scratch
        self.slots: list[int] = []
        self.length = 0
        self.dropped = 0  # Blocks let go, directly after the sinks.
        self._size = pool.config.block_size
        self.skip = -pool.config.n_init % self._size
        self.sink_pages = (pool.config.n_init + self.skip) // self._size
        self.lender: PageTable | None = None  # It is never changed, so forks share it.
        self.borrowed = 0
        self.pinned: Sequence[int] = ()
        weakref.finalize(self, pool.release, self.slots, is_scratch).atexit = False

    def fork(self) -> PageTable:
        twin = PageTable(self.pool, self.is_scratch)
        twin.lender = self.lender
        twin.borrowed = self.borrowed
        twin.pinned = self.pinned
        with self.pool:
            self.pool.slots.share(self.slots)
            twin.slots[:] = self.slots
            twin.length = self.length
            twin.dropped = self.dropped
        return twin

    def place(self, token: int) -> int:
        """Counted from the start of the first page."""
        return self.skip + token - self.dropped * self._size

    def pages_for(self, length: int) -> int:
        return -(-self.place(length) // self._size) if length else 0

    def pinned_before(self, block: int) -> Sequence[int]:
        return self.pinned and self.pinned[: bisect_left(self.pinned, block)]

    def front(self, first_block: int) -> int:
        """The keys of the sinks and of the pinned blocks."""
        return self.pool.config.n_init + len(self.pinned_before(first_block)) * self._size

    def visible(self, first_block: int, gap: int, length: int) -> tuple[list[int], int]:
        """The slots of the front, of `gap` blocks to come and of the window up to `length`; and their count of keys."""
        skipped = 0 if self.lender else first_block
        pinned = (
            [self.slots[self.sink_pages + block] for block in self.pinned_before(first_block)] if self.pinned else []
        )
        window = self.slots[self.sink_pages + skipped - self.dropped : self.pages_for(length)]
        slots = self.slots[: self.sink_pages] + pinned + [0] * gap + window
        return slots, length + (len(pinned) + gap - skipped) * self._size

    @property
    def num_blocks(self) -> int:
        """Whole pages after the sinks."""
        return max(self.length - self.pool.config.n_init, 0) // self._size

    @property
    def num_stored(self) -> int:
        """Of the blocks that it retrieves from."""
        return (self.lender or self).num_blocks

    def choosable(self) -> list[int]:
        """The slots of all those, with -1 for the ones that are pinned."""
        slots = self.blocks(self.num_stored)
        for block in self.pinned_before(len(slots)):
            slots[block] = -1
        return slots

    def blocks(self, stop: int, start: int = 0) -> list[int]:
        """The slots of blocks that can be retrieved."""
        if self.lender:
            return self.lender.blocks(stop, start)
        return self.slots[self.sink_pages + start - self.dropped : self.sink_pages + stop - self.dropped]

    def drop_blocks(self, count: int) -> None:
        """Let go of the row's first `count` blocks."""
        if count > self.dropped:
            self._release(slice(self.sink_pages, self.sink_pages + count - self.dropped))
            self.dropped = count

    def truncate(self, length: int) -> None:
        self._release(slice(self.pages_for(length), None))
        self.length = length
        self.dropped = self.dropped if length else 0

    def _release(self, pages: slice) -> None:
        slots = self.slots[pages]
        del self.slots[pages]
        self.pool.release(slots)


def extend(tables: Sequence[PageTable], counts: Sequence[int], upcoming: int = 0) -> list[list[int]]:
    """Give each table pages for `count` more tokens, and return those tokens' places in the pool.

    `upcoming` counts the tokens that later passes will bring, so that the pool grows only once.
    """
    pool = tables[0].pool
    size = pool.config.block_size
    growing = [pair for pair in zip(tables, counts, strict=True) if pair[1]]
    mid_page = [table for table, _ in growing if table.length and table.place(table.length) % size]
    shared = [table for table in mid_page if pool.slots.users[table.slots[-1]] > 1]
    missing = sum(table.pages_for(table.length + count) - len(table.slots) for table, count in growing)
    later = upcoming // size if pool.config.keeps_blocks else 0
    with_a_window = sum(table.length >= pool.config.n_local for table in tables)
    pool.reserve(len(shared) + missing + later, max(with_a_window, 1))
    if shared:
        originals = [table.slots[-1] for table in shared]
        copies = pool.slots.take(len(shared))
        for table, slot in zip(shared, copies, strict=True):
            table.slots[-1] = slot
        pool.release(originals)
        for layer in pool.layers.values():
            layer.restore(copies, layer.export(originals, layer.device))
    places = []
    for table, count in zip(tables, counts, strict=True):
        first = table.place(table.length)
        table.length = table.length + count
        table.slots += pool.slots.take(table.pages_for(table.length) - len(table.slots))
        places.append([table.slots[at // size] * size + at % size for at in range(first, first + count)])
    return places

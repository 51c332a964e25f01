"""The tokens of one row in one layer, as a list of pages."""

from __future__ import annotations

import copy

import torch
from torch import Tensor

from ..kernels.pages import Span, to_device
from .pool import Page, Pool


class PageTable:
    """Sink pages, then a page for each block. The first page starts part-way in, so that the sinks end at an edge.

    A full page never changes and may be shared. A page that is still filling belongs to one table.
    """

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.length = 0
        self.pages: list[Page] = []
        self.dropped = 0  # Blocks let go, directly after the sinks.
        self._size = pool.config.block_size
        self._skip = -pool.config.n_init % self._size
        self._sink_pages = (pool.config.n_init + self._skip) // self._size
        self._slots: Tensor | None = None
        self._last_table: tuple[int, Tensor | None, Tensor] | None = None

    def append(self, encoded: list[Tensor]) -> None:
        """Add tokens [G, L, ...], as `Pages.encode` gives them."""
        first, offset = divmod(self._place(self.length), self._size)
        self.length += encoded[0].shape[1]
        if missing := self._pages_for(self.length) - len(self.pages):
            self._set_pages(self.pages + self.pool.allocate(missing))
        self.pool.write(self.pages[first:], offset, encoded)

    def span(self, first_block: int, blocks: Tensor | None) -> Span:
        """The sinks, `blocks` [G, K], and every token from `first_block` on."""
        if self._last_table is None or self._last_table[0] != first_block or self._last_table[1] is not blocks:
            slots = self.slots().expand(self.pool.geometry.kv_heads, -1)
            parts = [slots[:, : self._sink_pages], slots[:, self._sink_pages + first_block - self.dropped :]]
            if blocks is not None:
                parts.insert(1, slots.gather(1, blocks + self._sink_pages))
            self._last_table = first_block, blocks, torch.cat(parts, 1)
        left_out = first_block - (0 if blocks is None else blocks.shape[1])
        return Span(self._last_table[2], self._skip, self.length - left_out * self._size)

    def slots(self) -> Tensor:
        if self._slots is None:
            self._slots = to_device([page.slot for page in self.pages], self.pool.device)
        return self._slots

    def block_slots(self, count: int) -> Tensor:
        return self.slots()[self._sink_pages : self._sink_pages + count]

    def drop_blocks(self, count: int) -> None:
        """Let go of the row's first `count` blocks."""
        if count > self.dropped:
            self._set_pages(self.pages[: self._sink_pages] + self.pages[self._sink_pages + count - self.dropped :])
            self.dropped = count

    def fork(self) -> PageTable:
        twin = copy.copy(self)
        twin.truncate(self.length)
        return twin

    def truncate(self, length: int) -> None:
        self.length = length
        pages = self.pages[: self._pages_for(length)]
        if pages and (filled := self._place(length) % self._size):
            content = [plane[:, :filled] for plane in self.pool.read(pages[-1:])]
            pages[-1:] = self.pool.allocate(1)
            self.pool.write(pages[-1:], 0, content)
        self._set_pages(pages)

    def export(self) -> list[Tensor]:
        """The tokens held, as host tensors that `restore` takes."""
        if self.pool.cache:
            self.pool.cache.flush()
        slots = [page.slot for page in self.pages]
        held = slice(self._skip, self._place(self.length))
        return [plane.detach()[:, slots].flatten(1, 2)[:, held].cpu().contiguous() for plane in self.pool.pages.planes]

    def restore(self, planes: list[Tensor], dropped: int) -> None:
        """Fill an empty table."""
        held, step = planes[0].shape[1], self.pool.config.exc_block_size
        for plane, stored in zip(planes, self.pool.pages.planes, strict=True):
            if (plane.shape, plane.dtype) != ((len(stored), held, stored.shape[-1]), stored.dtype):
                raise ValueError(f"keys or values of shape {tuple(plane.shape)} and {plane.dtype} do not fit the model")
        self.pool.reserve(self._pages_for(held))
        for start in range(0, held, step):
            self.append([plane[:, start : start + step].to(self.pool.device) for plane in planes])
        self.dropped = dropped
        self.length += dropped * self._size

    def _place(self, token: int) -> int:
        return self._skip + token - self.dropped * self._size

    def _pages_for(self, length: int) -> int:
        return -(-self._place(length) // self._size) if length else 0

    def _set_pages(self, pages: list[Page]) -> None:
        self.pages, self._slots, self._last_table = pages, None, None

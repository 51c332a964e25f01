"""A few frames on the device, in front of pages that live on the host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..config import AttentionConfig
from ..kernels.pages import Pages, Span, to_device
from .frames import FrameTable


class DeviceCache:
    """A write-back cache. Each KV head retrieves its own blocks, so each has its own frame table.

    The host waits for the device only to learn which pages a new selection needs, and only once some page has
    been evicted.
    """

    def __init__(self, home: Pages, frames: Pages, config: AttentionConfig) -> None:
        self.home = home
        self.frames = frames
        cached = 2 * config.topk if config.max_cached_block is None else config.max_cached_block
        self._spare = max(cached - config.topk, 0)
        frames.grow(self.frames_needed(config))
        heads, self._device = len(frames.planes[0]), frames.planes[0].device
        self._tables = [FrameTable(frames.capacity, config.cache_strategy, config.score_decay) for _ in range(heads)]
        self._dirty: list[set[int]] = [set() for _ in range(heads)]
        self._frame_of = torch.zeros(heads, 0, dtype=torch.long, device=self._device)  # [G, slots]
        self._has_evicted = False
        self._resident: list[Tensor] = []  # The tables of the last fetch, until the next eviction.

    @staticmethod
    def frames_needed(config: AttentionConfig) -> int:
        """For one row: its cached blocks, and its sinks, window and step, each of which may straddle a page."""
        cached = 2 * config.topk if config.max_cached_block is None else max(config.max_cached_block, config.topk)
        return cached + (config.n_init + config.n_local + config.exc_block_size) // config.block_size + 4

    def write(self, slots: list[int], offset: int, encoded: list[Tensor]) -> None:
        self._admit([slots] * len(self._tables), fresh=set(slots[bool(offset) :]))
        self.frames.write(self._frame_of[:, to_device(slots, self._device)], offset, encoded)
        for dirty in self._dirty:
            dirty.update(slots)

    def fetch(self, spans: Sequence[Span]) -> list[Span]:
        """The same spans in terms of frames, valid until the next fetch or write."""
        tables = [span.table for span in spans]
        if self._has_evicted and not all(any(table is known for known in self._resident) for table in tables):
            self._admit(torch.cat(tables, 1).tolist(), fresh=set())
            self._resident = tables
        return [replace(span, table=self._frame_of.gather(1, span.table)) for span in spans]

    def flush(self) -> None:
        """Bring the host's pages up to date."""
        for head, table in enumerate(self._tables):
            self._write_back(head, table.frames)

    def _admit(self, slots: list[list[int]], fresh: set[int]) -> None:
        """Make each head's slots resident. `fresh` ones are about to be overwritten, so they are not loaded."""
        self._fit(max(len(set(of_head)) for of_head in slots))
        for head, table in enumerate(self._tables):
            admission = table.admit(slots[head])
            if admission.evictions:
                self._has_evicted, self._resident = True, []
                self._write_back(head, admission.evictions)
            if admission.loads:
                pages, frames = to_device([list(admission.loads), list(admission.loads.values())], self._device)
                self._frame_of[head, pages] = frames
                loads = {slot: frame for slot, frame in admission.loads.items() if slot not in fresh}
                _copy(self.home, list(loads), self.frames, list(loads.values()), head)

    def _write_back(self, head: int, frames: dict[int, int]) -> None:
        slots = [slot for slot in frames if slot in self._dirty[head]]
        _copy(self.frames, [frames[slot] for slot in slots], self.home, slots, head)
        self._dirty[head].difference_update(slots)

    def _fit(self, pages_at_once: int) -> None:
        if pages_at_once > self.frames.capacity:
            self.frames.grow(pages_at_once + self._spare)
            for table in self._tables:
                table.capacity = self.frames.capacity
        if self._frame_of.shape[1] < self.home.capacity:
            with torch.inference_mode(False):
                self._frame_of = torch.nn.functional.pad(
                    self._frame_of, (0, self.home.capacity - self._frame_of.shape[1])
                )


def _copy(source: Pages, from_slots: list[int], target: Pages, to_slots: list[int], head: int) -> None:
    if not from_slots:
        return
    origin = to_device(from_slots, source.planes[0].device)
    destination = to_device(to_slots, target.planes[0].device)
    for old, new in zip(source.planes, target.planes, strict=True):
        new[head, destination] = old[head, origin].to(new.device, non_blocking=new.is_cuda)

"""A few frames on the device, in front of pages that live on the host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from ..config import AttentionConfig
from ..kernels.pages import Pages, Span, to_device
from .frames import FrameTable

Place = tuple[int, int, int]  # KV head, slot on the host, frame on the device.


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
        return list(map(self.locate, spans))

    def locate(self, span: Span) -> Span:
        """As `fetch`, for pages that are known to be resident."""
        return replace(span, table=self._frame_of.gather(1, span.table))

    def flush(self) -> None:
        """Bring the host's pages up to date, and wait until they are."""
        self._write_back([(head, *entry) for head, table in enumerate(self._tables) for entry in table.frames.items()])
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _admit(self, slots: list[list[int]], fresh: set[int]) -> None:
        """Make each head's slots resident. `fresh` ones are about to be overwritten, so they are not loaded."""
        self._fit(max(len(set(of_head)) for of_head in slots))
        admissions = [table.admit(of_head) for table, of_head in zip(self._tables, slots, strict=True)]
        if evicted := [(head, *entry) for head, each in enumerate(admissions) for entry in each.evictions.items()]:
            self._has_evicted, self._resident = True, []
            self._write_back(evicted)
        if placed := [(head, *entry) for head, each in enumerate(admissions) for entry in each.loads.items()]:
            heads, pages, frames = self._columns(placed)
            self._frame_of[heads, pages] = frames
            self._load([place for place in placed if place[1] not in fresh])

    def _write_back(self, places: list[Place]) -> None:
        if places := sorted(place for place in places if place[1] in self._dirty[place[0]]):
            heads, _, frames = self._columns(places)
            runs = _runs(places)
            for near, far in zip(self.frames.planes, self.home.planes, strict=True):
                staged = near[heads, frames]
                for on_host, in_staged in runs:
                    far[on_host].copy_(staged[in_staged], non_blocking=near.is_cuda)
            for head, slot, _frame in places:
                self._dirty[head].remove(slot)

    def _load(self, places: list[Place]) -> None:
        if places := sorted(places):
            heads, _, frames = self._columns(places)
            runs = _runs(places)
            for near, far in zip(self.frames.planes, self.home.planes, strict=True):
                staged = near.new_empty(len(places), *near.shape[2:])
                for on_host, in_staged in runs:
                    staged[in_staged].copy_(far[on_host], non_blocking=near.is_cuda)
                near[heads, frames] = staged

    def _columns(self, places: list[Place]) -> Tensor:
        return to_device([list(column) for column in zip(*places, strict=True)], self._device)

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


def _runs(places: list[Place]) -> list[tuple[tuple[int, slice], slice]]:
    """Sorted places as runs that are adjacent on the host: (their index there, their slice of `places`).

    Only a contiguous piece of pinned memory is copied without the host waiting for it.
    """
    starts = [i for i, (head, slot, _) in enumerate(places) if i == 0 or places[i - 1][:2] != (head, slot - 1)]
    return [
        ((places[start][0], slice(places[start][1], places[stop - 1][1] + 1)), slice(start, stop))
        for start, stop in pairwise([*starts, len(places)])
    ]

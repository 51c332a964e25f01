"""Pages that do not fit on the device: they live in slabs on the host, behind a few frames on the device."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ..kernels.pages import Allocator, Pages, to_device
from ..settings.config import AttentionConfig
from .footprint import frames_needed
from .frames import FrameTable

Place = tuple[int, int, int]  # KV head, slot, frame.

_HOST_SLAB = 64  # Pages. A power of two, since PyTorch rounds pinned memory up to one.


class Overflow:
    """A write-back cache, whose frames follow the `resident` slots in `pages`. Each KV head has its own frame table.

    The host waits for the device only to learn which pages a new view needs, and only once a page has been evicted.
    """

    def __init__(self, pages: Pages, resident: int, config: AttentionConfig, allocate: Allocator) -> None:
        self._pages = pages
        self._resident = resident
        self._allocate = allocate
        self._spare = config.topk if config.max_cached_block is None else max(config.max_cached_block - config.topk, 0)
        self._tables = [FrameTable(0) for _ in range(len(pages.heads))]
        self._dirty: list[set[int]] = [set() for _ in self._tables]
        self.slabs: dict[int, list[Tensor]] = {}
        self._frame_of = torch.arange(resident, device=pages.heads.device).repeat(len(self._tables), 1)  # [G, slots]
        self._has_evicted = False
        self._fetched: object = None  # The label of the last fetch, until the next eviction.
        self._grow(frames_needed(config))

    def cover(self, capacity: int) -> None:
        with torch.inference_mode(False):
            self._frame_of = torch.nn.functional.pad(self._frame_of, (0, capacity - self._frame_of.shape[1]))
        for dirty, table in zip(self._dirty, self._tables, strict=True):
            dirty.difference_update(slot for slot in table.frames if slot >= capacity)

    def give_back(self, slots: slice) -> None:
        for dirty in self._dirty:
            dirty -= {slot for slot in dirty if slots.start <= slot < slots.stop}
        for slab in range(-(-slots.start // _HOST_SLAB), slots.stop // _HOST_SLAB):
            self.slabs.pop(slab, None)

    def admit_for_writing(self, slots: Sequence[int], continued: Collection[int]) -> None:
        self._admit([slots] * len(self._tables), continued)
        for dirty in self._dirty:
            dirty.update(slot for slot in slots if slot >= self._resident)

    def fetch(self, table: Tensor, label: object) -> Tensor:
        if self._has_evicted and (label is None or label != self._fetched):
            self._admit(table.expand(-1, len(self._tables), -1).transpose(0, 1).flatten(1).tolist(), None)
            self._fetched = label
        return self.locate(table)

    def locate(self, slots: Tensor) -> Tensor:
        """As `fetch`, for pages that are known to have frames."""
        return self._frame_of[self._pages.heads, slots].contiguous()

    def _admit(self, slots: Sequence[Sequence[int]], wanted: Collection[int] | None) -> None:
        """Give each head's slots frames, and load those that are `wanted`; None means all."""
        slots = [[slot for slot in dict.fromkeys(of_head) if slot >= self._resident] for of_head in slots]
        if (at_once := max(map(len, slots))) > self._tables[0].capacity:
            self._grow(at_once + self._spare)
        # The tables change only once the copies that they stand for are made, so a failure loses no page.
        tables = [table.copy() for table in self._tables]
        admissions = [table.admit(of_head) for table, of_head in zip(tables, slots, strict=True)]
        if evicted := [(head, *entry) for head, each in enumerate(admissions) for entry in each.evictions.items()]:
            self._has_evicted = True
            self._fetched = None
            self._write_back(sorted((head, slot, frame) for head, slot, frame in evicted if slot in self._dirty[head]))
            for head, slot, _ in evicted:
                self._dirty[head].discard(slot)
                del self._tables[head].frames[slot]
        if placed := [(head, *entry) for head, each in enumerate(admissions) for entry in each.loads.items()]:
            heads, numbers, frames = self._columns(placed)
            self._frame_of[heads, numbers] = frames
            self._load(sorted((head, slot, frame) for head, slot, frame in placed if wanted is None or slot in wanted))
        self._tables = tables

    def _write_back(self, places: list[Place]) -> None:
        if not places:
            return
        heads, _, frames = self._columns(places)
        for number, plane in enumerate(self._pages.planes):
            staged = plane[heads, frames]
            for run, on_host in self._host_runs(places, number):
                on_host.copy_(staged[run], non_blocking=plane.is_cuda)

    def _load(self, places: list[Place]) -> None:
        if not places:
            return
        heads, _, frames = self._columns(places)
        for number, plane in enumerate(self._pages.planes):
            staged = plane.new_empty(len(places), *plane.shape[2:])
            for run, on_host in self._host_runs(places, number):
                staged[run].copy_(on_host, non_blocking=plane.is_cuda)
            plane[heads, frames] = staged

    def _host_runs(self, places: list[Place], plane: int) -> Iterator[tuple[slice, Tensor]]:
        """The sorted places, in runs that are adjacent on the host. Only such memory is copied without a wait."""
        starts = [0]
        for number, (before, (head, slot, _)) in enumerate(pairwise(places), 1):
            if before[:2] != (head, slot - 1) or slot % _HOST_SLAB == 0:
                starts.append(number)
        for start, stop in pairwise([*starts, len(places)]):
            head, slot, _ = places[start]
            slab, first = divmod(slot, _HOST_SLAB)
            yield slice(start, stop), self._slab(slab)[plane][head, first : first + stop - start]

    def _slab(self, number: int) -> list[Tensor]:
        if number not in self.slabs:
            self.slabs[number] = [
                self._allocate((len(x), _HOST_SLAB, *x.shape[2:]), x.dtype) for x in self._pages.planes
            ]
        return self.slabs[number]

    def _columns(self, places: list[Place]) -> Tensor:
        heads, slots, frames = zip(*places, strict=True)
        return to_device([heads, slots, [self._resident + frame for frame in frames]], self._frame_of.device)

    def _grow(self, frames: int) -> None:
        self._pages.resize(self._resident + frames, [slice(0, self._pages.capacity)])
        for table in self._tables:
            table.capacity = frames

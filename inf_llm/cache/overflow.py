"""Pages that do not fit on the device: they live in slabs on the host, behind a few frames on the device."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..kernels.pages import Allocator, Pages, Scattered, to_device
from ..settings.config import AttentionConfig
from .footprint import frames_needed
from .frames import FrameTable

Place = tuple[int, int, int]  # KV head, slot, frame.

_HOST_SLAB = 64  # Pages. A power of two, since PyTorch rounds pinned memory up to one.


class Overflow:
    """A write-back cache, whose frames follow the `resident` slots in `pages`. Each KV head has its own frame table.

    The host waits for the device only to learn which pages a lookup has chosen, and only once a page has been evicted.
    A kernel that is given the `scattered` pages needs no such wait.
    """

    def __init__(self, pages: Pages, resident: int, config: AttentionConfig, allocate: Allocator) -> None:
        self._pages = pages
        self._resident = resident = max(resident, pages.capacity)
        self._allocate = allocate
        self._spare = config.topk if config.max_cached_block is None else max(config.max_cached_block - config.topk, 0)
        self._tables = [FrameTable(0) for _ in range(len(pages.heads))]
        self._dirty: list[set[int]] = [set() for _ in self._tables]
        self.slabs: dict[int, list[Tensor]] = {}
        device = pages.heads.device
        self._frame_of = torch.arange(resident, device=device).repeat(len(self._tables), 1)  # [G, slots]
        self._addresses = torch.zeros(len(pages.planes), 0, dtype=torch.long, device=device)  # Of the slabs.
        self._has_evicted = False
        self._fetched: object = None  # The label of the last fetch, until the next eviction.
        self._written: Sequence[int] = ()  # The slots of the last write, likewise.
        self._grow(frames_needed(config))

    @property
    def scattered(self) -> Scattered:
        return Scattered(self._pages, self._frame_of, self._addresses, _HOST_SLAB)

    def cover(self, capacity: int) -> None:
        """Its tables never shrink, since a slot beyond the capacity keeps its frame and may come back."""
        covered = max(capacity, self._frame_of.shape[1])
        with torch.inference_mode(False):
            self._frame_of = pad(self._frame_of, (0, covered - self._frame_of.shape[1]), value=-1)
            self._addresses = pad(self._addresses, (0, covered // _HOST_SLAB + 1 - self._addresses.shape[1]))
        self._written = ()
        for dirty, table in zip(self._dirty, self._tables, strict=True):
            dirty.difference_update(slot for slot in table.frames if slot >= capacity)

    def keep_only(self, resident: int) -> None:
        """Move all but the first `resident` slots to the host, to make room on the device."""
        if resident >= self._resident:
            return
        heads = range(len(self._tables))
        framed = [(head, slot, self._tables[head].frames[slot]) for head in heads for slot in sorted(self._dirty[head])]
        self._write_back(framed)
        leaving = range(resident, self._resident)
        self._write_back([(head, slot, slot - self._resident) for head in heads for slot in leaving])
        frames = self._tables[0].capacity
        self._pages.resize(resident + frames, [slice(0, resident)])
        self._resident = resident
        self._frame_of[:, resident:] = -1
        self._tables = [FrameTable(frames) for _ in heads]
        self._dirty = [set() for _ in heads]
        self._note_eviction()

    def give_back(self, slots: slice) -> None:
        self._written = ()
        for dirty in self._dirty:
            dirty -= {slot for slot in dirty if slots.start <= slot < slots.stop}
        for slab in range(-(-slots.start // _HOST_SLAB), slots.stop // _HOST_SLAB):
            self.slabs.pop(slab, None)

    def admit_for_writing(self, slots: Sequence[int], continued: Collection[int]) -> None:
        if slots == self._written:
            return
        self._admit([slots] * len(self._tables), continued)
        for dirty in self._dirty:
            dirty.update(slot for slot in slots if slot >= self._resident)
        self._written = slots

    def fetch(self, table: Tensor, label: object, known: Sequence[Sequence[int]] | None) -> Tensor:
        if self._has_evicted and (label is None or label != self._fetched):
            heads = len(self._tables)
            if known is None:
                self._admit(table.expand(-1, heads, -1).transpose(0, 1).flatten(1).tolist(), None)
            else:
                self._admit([[slot for own in known for slot in own]] * heads, None)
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
            self._note_eviction()
            self._write_back(sorted((head, slot, frame) for head, slot, frame in evicted if slot in self._dirty[head]))
            for head, slot, _ in evicted:
                self._dirty[head].discard(slot)
                del self._tables[head].frames[slot]
            heads, numbers, frames = self._columns(evicted)
            self._frame_of[heads, numbers] = torch.full_like(frames, -1)
        if placed := [(head, *entry) for head, each in enumerate(admissions) for entry in each.loads.items()]:
            heads, numbers, frames = self._columns(placed)
            self._frame_of[heads, numbers] = frames
            self._load(sorted((head, slot, frame) for head, slot, frame in placed if wanted is None or slot in wanted))
        self._tables = tables

    def _note_eviction(self) -> None:
        self._has_evicted = True
        self._fetched = None
        self._written = ()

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
            self._addresses[:, number] = to_device([x.data_ptr() for x in self.slabs[number]], self._addresses.device)
        return self.slabs[number]

    def _columns(self, places: list[Place]) -> Tensor:
        heads, slots, frames = zip(*places, strict=True)
        return to_device([heads, slots, [self._resident + frame for frame in frames]], self._frame_of.device)

    def _grow(self, frames: int) -> None:
        self._pages.resize(self._resident + frames, [slice(0, self._pages.capacity)])
        for table in self._tables:
            table.capacity = frames

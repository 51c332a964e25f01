"""The pages of all layers that attend alike, shared by the rows of a batch and by their forks."""

from __future__ import annotations

import os
import threading
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from ..kernels.attention import Geometry
from ..settings.config import AttentionConfig
from ..system.machine import device_memory
from .footprint import device_room, frames_needed, is_offloaded, may_overflow, page_bytes
from .layer import PagedLayer
from .slots import SLAB, Slots

_WORTH_SHRINKING = 16 * SLAB
_SPARE_WHEN_FULL = (
    32  # A pool that overflows grows by one part in this many, since a spare page's index pushes others out.
)
_KEPT_SHARE = 1 / 16  # Of a GPU's memory.


class Pool:
    """A slot means the same place in every layer. Slots below `resident` stay on the device; None means all.

    Read and write inside `with pool:`, since forks of one cache may run in different threads. A pool that is not
    `kept` serves one pass, and holds a layer's pages only while that layer runs.
    """

    def __init__(
        self,
        geometries: Mapping[int, Geometry],
        config: AttentionConfig,
        devices: Sequence[torch.device],
        dtype: torch.dtype,
        kept: bool,
    ) -> None:
        self.geometries = geometries
        self.config = config
        self.slots = Slots()
        self.places = {number: place for place, number in enumerate(geometries)}
        self.owners = {geometry.owner for geometry in geometries.values()} - {None}
        self.layers: dict[int, PagedLayer] = {}  # Those that store pages.
        self.resident = 1 if kept and is_offloaded(config, devices[0]) else None
        self._may_overflow = kept and may_overflow(config, devices[0])
        self.moves = 0  # How often the layers' tensors have moved.
        self._kept = kept
        self.is_indexed = config.looks_per_token
        self.is_split = any(geometry.ranks.count > 1 for geometry in geometries.values())
        self._page_bytes: Counter[torch.device] = Counter()
        self._index_bytes: Counter[torch.device] = Counter()  # That part of a page which never overflows.
        for number, geometry in geometries.items():
            stored, index = page_bytes(geometry, config, devices[number], dtype)
            self._page_bytes[devices[number]] += stored + index
            self._index_bytes[devices[number]] += index
        self._rows = 1  # The most that frames have been counted for.
        self.wants_graphs = config.graphs is not False and any(device.type == "cuda" for device in devices)
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._depth = 0
        self._expecting = 0
        self._released: deque[tuple[Sequence[int], bool]] = deque()

    def __enter__(self) -> None:
        if self.config.offload_dir and os.getpid() != self._process:
            raise ValueError(
                "this cache lies in files of offload_dir that the parent process uses; read the text again"
            )
        self._lock.acquire()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        try:
            while self._depth == 1 and self._released:
                slots, is_scratch = self._released.popleft()
                slabs = self.slots.release(slots)
                if not (is_scratch and self._expecting):  # Otherwise the next piece is about to take them.
                    self._give_back(slabs)
        finally:
            self._depth -= 1
            self._lock.release()

    def layer(self, number: int, device: torch.device, dtype: torch.dtype) -> PagedLayer:
        """Made at first use, when its device and dtype are known for certain."""
        if (layer := self.layers.get(number)) is None:
            layer = PagedLayer(self.places[number], self.geometries[number], self.config, device, dtype)
            layer.resize(self.slots.capacity, self.resident, ())
            if self._kept:
                self.layers[number] = layer
        elif (layer.device, layer.dtype) != (device, dtype):
            raise ValueError(
                f"this cache holds {layer.dtype} on {layer.device}, but the model gives {dtype} on {device}"
            )
        return layer

    def holder(self, number: int) -> PagedLayer:
        """The layer whose pages this one reads."""
        owner = self.geometries[number].owner
        return self.layers[number if owner is None else owner]

    def reserve(self, count: int, rows: int = 1) -> None:
        """Make room for `count` more pages. Only this and `release` move a layer's tensors."""
        old = self.slots.capacity
        missing = count - len(self.slots.free)
        needs_frames = self._may_overflow and self.resident is not None and rows > self._rows
        if missing <= 0 and not needs_frames:
            return
        capacity = old + max(missing, old // 4) if missing > 0 else old
        if self._may_overflow:
            capacity = self._share_out_the_device(old + max(missing, 0), capacity, rows)
        self._resize(capacity)

    def movable_bytes(self, device: torch.device) -> int:
        """What its pages take there, and could give up to the host."""
        if not (self._may_overflow and self.layers):
            return 0
        pages = (self.resident or self.slots.capacity - len(self.slots.free)) - 1
        return pages * (self._page_bytes[device] - self._index_bytes[device])

    def _share_out_the_device(self, needed: int, wanted: int, rows: int) -> int:
        """Decide how many pages stay resident, and return the capacity. Every page's index needs the device."""
        rooms = {device: device_room(device) + self._held_on(device) for device in self._page_bytes}
        whole = min(rooms[device] // size for device, size in self._page_bytes.items())
        if self.resident is None and needed <= whole:
            return min(wanted, whole)
        self._rows = max(rows, self._rows if self.resident else 1)
        frames = frames_needed(self.config, self._rows)
        capacity = min(wanted, needed + needed // _SPARE_WHEN_FULL)
        capacity += -capacity % SLAB
        stored = self._page_bytes - self._index_bytes
        fitting = min((rooms[device] - capacity * self._index_bytes[device]) // stored[device] for device in rooms)
        self.resident = max(min(fitting - frames, self.resident or capacity), 1)
        return capacity

    def _held_on(self, device: torch.device) -> int:
        return sum(layer.device_bytes for layer in self.layers.values() if layer.device == device)

    @contextmanager
    def expecting(self, count: int) -> Iterator[None]:
        """Make room for `count` pages, and do not shrink meanwhile, though others come and go."""
        with self:
            self.reserve(count)
            self._expecting += 1
        try:
            yield
        finally:
            with self:
                self._give_back(self.slots.empty_slabs())
                self._expecting -= 1

    def release(self, slots: Sequence[int], is_scratch: bool = False) -> None:
        """Safe in a finaliser, which may run at any time: if the pool is in use, its user does the work on leaving."""
        self._released.append((slots, is_scratch))
        if self._lock.acquire(blocking=False):
            self._depth += 1
            self.__exit__()

    def _give_back(self, slabs: list[slice]) -> None:
        for slab in slabs:
            for layer in self.layers.values():
                layer.give_back(slab)
        if slabs and self.slots.capacity > _WORTH_SHRINKING and not (self._expecting or self._is_worth_keeping()):
            needed = self.slots.slabs_in_use()[-1].stop
            if needed <= self.slots.capacity // 2:
                if self._may_overflow and needed <= (self.resident or 0):
                    self.resident = None
                self._resize(needed)

    def _is_worth_keeping(self) -> bool:
        """Recorded steps hold its addresses. A larger pool took far longer to fill than they take to record again."""
        if not self.wants_graphs or self.resident is not None:
            return False
        sizes = [(device, size) for device, size in self._page_bytes.items() if device.type == "cuda"]
        return all(self.slots.capacity * size <= _KEPT_SHARE * device_memory(device)[1] for device, size in sizes)

    def _resize(self, capacity: int) -> None:
        in_use = self.slots.slabs_in_use()
        capacity = capacity + -capacity % SLAB
        self.moves += 1
        if capacity < self.slots.capacity:  # In this order, no slot is without memory if an allocation fails.
            self.slots.resize(capacity)
        for layer in self.layers.values():
            layer.resize(capacity, self.resident, in_use)
        self.slots.resize(capacity)

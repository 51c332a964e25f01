"""Pieces in the host's memory."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from typing import NamedTuple

import torch

from ..cache.allocators import HOST, in_memory
from .room import Room
from .shelf import Planes

_ALIGNMENT = 64


class _Entry(NamedTuple):
    planes: Planes
    nbytes: int
    used: float


class MemoryShelf:
    """A Shelf, and a Tenant of the `room`."""

    def __init__(self, room: Room) -> None:
        self.nbytes = 0
        self._room = room
        self._entries: dict[str, _Entry] = {}  # The one that was used longest ago comes first.
        room.tenants.add(self)

    @property
    def limit(self) -> int:
        return self._room.limit

    @property
    def oldest_use(self) -> float:
        return next((entry.used for entry in self._entries.values()), math.inf)

    def evict(self) -> None:
        self.nbytes -= self._entries.pop(next(iter(self._entries))).nbytes

    def touch(self, keys: Iterable[str]) -> float:
        with self._room.lock:
            now = time.monotonic()
            for key in keys:
                if entry := self._entries.pop(key, None):
                    self._entries[key] = entry._replace(used=now)
        return now

    def get(self, key: str) -> Planes | None:
        with self._room.lock:
            entry = self._entries.get(key)
        return entry and entry.planes

    def put(self, key: str, planes: Planes, since: float) -> None:
        sizes = [plane.nbytes + -plane.nbytes % _ALIGNMENT for plane in planes.values()]
        size = sum(sizes)
        with self._room.lock:
            if key not in self._entries and size <= self.limit and self._room.shrink_to(self.limit - size, since):
                self._entries[key] = _Entry(_in_one_buffer(planes, sizes), size, time.monotonic())
                self.nbytes += size

    def clear(self) -> None:
        with self._room.lock:
            self._entries = {}
            self.nbytes = 0


def _in_one_buffer(planes: Planes, sizes: list[int]) -> Planes:
    """It goes back to the system when the piece is evicted, which many small tensors would not."""
    parts = in_memory(HOST)((sum(sizes),), torch.uint8).split(sizes)
    return {
        name: part[: plane.nbytes].view(plane.dtype).view(plane.shape).copy_(plane)
        for (name, plane), part in zip(planes.items(), parts, strict=True)
    }

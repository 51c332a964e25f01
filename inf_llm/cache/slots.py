"""Which slots are in use, and by how many page tables. Integers only, so it is tested without a device."""

from __future__ import annotations

import heapq
from collections.abc import Iterable

SLAB = 16  # Slots that are taken from the system, and given back, together.


class Slots:
    """Slot 0 is never handed out: padding is written there."""

    def __init__(self) -> None:
        self.users = [1] + [0] * (SLAB - 1)
        self.free = list(range(1, SLAB))  # A heap, so that the last slabs empty first and a row's pages are adjacent.

    @property
    def capacity(self) -> int:
        return len(self.users)

    def take(self, count: int) -> list[int]:
        slots = [heapq.heappop(self.free) for _ in range(count)]
        self.share(slots)
        return slots

    def share(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self.users[slot] += 1

    def release(self, slots: Iterable[int]) -> list[slice]:
        """Returns the slabs that this leaves empty."""
        slabs = set()
        for slot in slots:
            self.users[slot] -= 1
            if not self.users[slot]:
                heapq.heappush(self.free, slot)
                slabs.add(slot - slot % SLAB)
        return self._runs(sorted(slabs), in_use=False)

    def slabs_in_use(self) -> list[slice]:
        return self._runs(range(0, self.capacity, SLAB), in_use=True)

    def empty_slabs(self) -> list[slice]:
        return self._runs(range(0, self.capacity, SLAB), in_use=False)

    def resize(self, capacity: int) -> None:
        """`capacity` is whole slabs, which cover every slot in use."""
        users = (self.users + [0] * capacity)[:capacity]
        free = [slot for slot, count in enumerate(users) if not count]
        self.users, self.free = users, free  # Together, so that no failure comes between them.

    def _runs(self, starts: Iterable[int], in_use: bool) -> list[slice]:
        runs: list[slice] = []
        for start in starts:
            if any(self.users[start : start + SLAB]) == in_use:
                first = runs.pop().start if runs and runs[-1].stop == start else start
                runs.append(slice(first, start + SLAB))
        return runs

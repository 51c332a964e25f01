"""Which pages sit in which frames of a device cache. Integers only, so it is tested without a device."""

from __future__ import annotations

import copy
import heapq
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass
class Admission:
    """The copies that an admission calls for, as {page: frame}. Evictions come first."""

    evictions: dict[int, int] = field(default_factory=dict)
    loads: dict[int, int] = field(default_factory=dict)


class FrameTable:
    """Evicts the page used longest ago (`lru`), loaded longest ago (`fifo`), or used least of late (`lru-s`).

    For `lru-s`, each use adds 1 to a page's score, and each admission multiplies all scores by `decay`.
    """

    def __init__(self, capacity: int, strategy: str = "lru", decay: float = 0.1) -> None:
        self.frames: dict[int, int] = {}  # In order of eviction for lru and fifo.
        self.capacity = capacity
        self._strategy = strategy
        self._decay = decay
        self._clock = 0
        self._scores: dict[int, tuple[float, int]] = {}

    def copy(self) -> FrameTable:
        twin = copy.copy(self)
        twin.frames = dict(self.frames)
        twin._scores = dict(self._scores)
        return twin

    def admit(self, pages: Iterable[int]) -> Admission:
        """Give every one of `pages` a frame; none of them is evicted for another."""
        needed = dict.fromkeys(pages)
        if len(needed) > self.capacity:
            raise ValueError(f"{len(needed)} pages do not fit in {self.capacity} frames")
        self._clock += 1
        missing = [page for page in needed if page not in self.frames]
        free = sorted(set(range(self.capacity)) - set(self.frames.values()))[: len(missing)] if missing else []
        admission = Admission()
        for page in self._victims(len(missing) - len(free), needed):
            admission.evictions[page] = self.frames.pop(page)
            self._scores.pop(page, None)
        admission.loads = dict(zip(missing, free + list(admission.evictions.values()), strict=True))
        self.frames.update(admission.loads)
        if self._strategy != "fifo":
            for page in needed:
                self.frames[page] = self.frames.pop(page)
        if self._strategy == "lru-s":
            for page in needed:
                self._scores[page] = self._score(page) + 1, self._clock
        return admission

    def _victims(self, count: int, needed: dict[int, None]) -> list[int]:
        if count == 0:
            return []
        idle = [page for page in self.frames if page not in needed]
        return heapq.nsmallest(count, idle, key=self._score) if self._strategy == "lru-s" else idle[:count]

    def _score(self, page: int) -> float:
        score, since = self._scores.get(page, (0.0, self._clock))
        return score * self._decay ** (self._clock - since)

"""Which pages sit in which frames of a device cache. Integers only, so it is tested without a device."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice


@dataclass
class Admission:
    """The copies that an admission calls for, as {page: frame}. Evictions come first."""

    evictions: dict[int, int] = field(default_factory=dict)
    loads: dict[int, int] = field(default_factory=dict)


class FrameTable:
    """Evicts the page that was used longest ago."""

    def __init__(self, capacity: int) -> None:
        self.frames: dict[int, int] = {}  # In the order of eviction.
        self.capacity = capacity

    def copy(self) -> FrameTable:
        twin = copy.copy(self)
        twin.frames = dict(self.frames)
        return twin

    def admit(self, pages: Iterable[int]) -> Admission:
        """Give every one of `pages` a frame; none of them is evicted for another."""
        needed = dict.fromkeys(pages)
        if len(needed) > self.capacity:
            raise ValueError(f"{len(needed)} pages do not fit in {self.capacity} frames")
        missing = [page for page in needed if page not in self.frames]
        free = sorted(set(range(self.capacity)) - set(self.frames.values()))[: len(missing)] if missing else []
        admission = Admission()
        idle = (page for page in self.frames if page not in needed)
        for page in list(islice(idle, len(missing) - len(free))):
            admission.evictions[page] = self.frames.pop(page)
        admission.loads = dict(zip(missing, free + list(admission.evictions.values()), strict=True))
        self.frames.update(admission.loads)
        for page in needed:
            self.frames[page] = self.frames.pop(page)
        return admission

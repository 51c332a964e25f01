"""From the scores of blocks to the passages that fill some room."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from .ranking import best_blocks
from .selection import Source
from .words import Scores


class Passages(Protocol):
    """A text as passages can be cut from it. Its places count tokens or characters."""

    def around(self, block: int) -> Sequence[range]:
        """The block in whole sentences, after whatever those need to be understood."""

    def shortened(self, block: int, room: int) -> Sequence[range]:
        """The same, cut to that size."""

    def merged(self, ranges: Sequence[range]) -> Sequence[range]: ...

    def size(self, ranges: Sequence[range]) -> int:
        """Of ranges that are merged, as the model would be shown them."""


@dataclass
class Room:
    """It has a `size`, and holds these ranges of the `text` so far."""

    text: Passages
    size: int
    held: Sequence[range] = ()

    def add(self, ranges: Sequence[range]) -> bool:
        """Whether they fit."""
        more = self.text.merged([*self.held, *ranges])
        if fits := self.text.size(more) <= self.size:
            self.held = more
        return fits

    def fill(self, scores: Scores, tries: int) -> list[Source]:
        """With as many of the best `tries` blocks as fit, best first. The very best is cut if it must be."""
        found: list[Source] = []
        for block in best_blocks(scores, tries):
            if scores[block] < 0:
                break
            parts = self.text.around(block)
            is_added = self.add(parts)
            if not (is_added or found):
                parts = self.text.shortened(block, self.size - self.text.size(self.held))
                is_added = self.add(parts)
            found += [Source(part.start, part.stop, float(scores[block])) for part in parts if part and is_added]
        return found

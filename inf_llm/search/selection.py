"""From the scores of blocks to the passages that fill some room."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from .ranking import best_blocks
from .words import Scores


@dataclass(frozen=True)
class Source:
    """`text[start:end]` is a passage. Scores compare within one answer."""

    start: int
    end: int
    score: float


class Room(Protocol):
    """What passages go into. It counts in tokens or in characters, and can hold at most `blocks` of those."""

    @property
    def blocks(self) -> int: ...

    def take(self, block: int, must: bool) -> Sequence[range]:
        """The block in whole sentences, with what they need; nothing if they do not fit. What it `must` take is cut."""


def select(scores: Scores, room: Room) -> list[Source]:
    """The best first. They may overlap."""
    found: list[Source] = []
    for block in best_blocks(scores, room.blocks):
        if scores[block] >= 0:
            found += [Source(part.start, part.stop, float(scores[block])) for part in room.take(block, not found)]
    return found


def union(sources: Iterable[Source]) -> tuple[Source, ...]:
    """In the text's order, with none touching another."""
    joined: list[Source] = []
    for source in sorted(sources, key=lambda source: source.start):
        if joined and source.start <= joined[-1].end:
            last = joined.pop()
            source = Source(last.start, max(last.end, source.end), max(last.score, source.score))
        joined.append(source)
    return tuple(joined)

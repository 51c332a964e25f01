"""A place in a text that bears on an answer."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Source:
    """`text[start:end]` is a passage. Scores compare within one answer."""

    start: int
    end: int
    score: float


def union(sources: Iterable[Source]) -> tuple[Source, ...]:
    """In the text's order, with none touching another."""
    joined: list[Source] = []
    for source in sorted(sources, key=lambda source: source.start):
        if joined and source.start <= joined[-1].end:
            last = joined.pop()
            source = Source(last.start, max(last.end, source.end), max(last.score, source.score))
        joined.append(source)
    return tuple(joined)

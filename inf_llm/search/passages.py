"""Passages of a text, within a budget of characters."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby

from .heads import BLOCK_SIZE
from .index import TextIndex
from .selection import Source, select, union
from .sentences import edge_after, edge_before
from .tables import Headers, whole_lines
from .words import Scores


def choose_passages(index: TextIndex, scores: Scores, budget: int) -> tuple[Source, ...]:
    """In the text's order. None crosses from one of its joined texts to the next."""
    found = sorted(select(scores, _Room(index, budget)), key=lambda source: source.start)
    by_text = groupby(found, lambda source: bisect_right(index.breaks, source.start))
    return tuple(part for _, own in by_text for source in union(own) for part in trimmed(index.text, source))


def trimmed(text: str, source: Source) -> Iterator[Source]:
    """Without white space at its ends, unless that leaves nothing."""
    passage = text[source.start : source.end]
    if passage.strip():
        yield Source(source.end - len(passage.lstrip()), source.start + len(passage.rstrip()), source.score)


class _Room:
    def __init__(self, index: TextIndex, budget: int) -> None:
        self.blocks = budget // BLOCK_SIZE + 1  # A token has a character or more.
        self._index = index
        self._budget = budget
        self._headers = Headers(index.text)
        self._held: Sequence[Source] = ()

    def take(self, block: int, must: bool) -> Sequence[range]:
        text, edges, breaks = self._index.text, self._index.edges, self._index.breaks
        part = min(bisect_right(breaks, edges[block]), len(breaks) - 1)
        whole = range(breaks[part - 1], breaks[part])
        own = range(edges[block], edges[block + 1])
        if header := self._headers.of(own, whole):
            parts = [header, whole_lines(text, own, whole)]
        else:
            parts = [range(edge_before(text, own.start, whole.start), edge_after(text, own.stop, whole.stop))]
        if must and sum(map(len, parts)) > self._budget:
            kept = [header] if header and 2 * len(header) <= self._budget else []
            parts = [*kept, _shortened(text, parts[-1], own.start, self._budget - sum(map(len, kept)))]
        held = union([*self._held, *(Source(each.start, each.stop, 0) for each in parts)])
        if sum(source.end - source.start for source in held) > self._budget:
            return ()
        self._held = held
        return parts


def _shortened(text: str, passage: range, block_start: int, budget: int) -> range:
    """To `budget` characters around its block, and to whole words if any fit."""
    start = max(passage.start, min(block_start, passage.stop - budget))
    end = min(start + budget, passage.stop)
    if start > passage.start:
        start = text.find(" ", start - 1, end - 1) + 1 or start
    if end < passage.stop:
        end = text.rfind(" ", start + 1, end + 1) + 1 or end
    return range(start, min(end, start + budget))

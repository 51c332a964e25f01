"""Passages of a plain text, by its characters."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from .heads import BLOCK_SIZE
from .index import TextIndex
from .room import Room
from .selection import Source, union
from .sentences import edge_after, edge_before
from .tables import Headers, whole_lines
from .words import Scores

Measure = Callable[[str], int]


def choose_passages(
    index: TextIndex, scores: Scores, size: int, measure: Measure | None = None, first: Sequence[range] = ()
) -> tuple[Source, ...]:
    """In the text's order, and none crosses from one of its joined texts to the next.

    Together they have at most `size` characters, or as many of whatever the `measure` counts in a text. The ranges
    that come `first` are taken whole, if they fit.
    """
    tries = (2 if measure else 1) * size // BLOCK_SIZE + 1  # A token has a character or more.
    room = Room(_Passages(index, measure), size)
    found = [Source(part.start, part.stop, 1.0) for part in first if room.add([part])]
    found = sorted([*found, *room.fill(scores, tries)], key=lambda source: source.start)
    by_text = groupby(found, lambda source: bisect_right(index.breaks, source.start))
    return tuple(part for _, own in by_text for source in union(own) for part in trimmed(index.text, source))


def trimmed(text: str, source: Source) -> Iterator[Source]:
    """Without white space at its ends, unless that leaves nothing."""
    passage = text[source.start : source.end]
    if passage.strip():
        yield Source(source.end - len(passage.lstrip()), source.start + len(passage.rstrip()), source.score)


class _Passages:
    """A table's row comes whole, and after its header."""

    def __init__(self, index: TextIndex, measure: Measure | None) -> None:
        self._index = index
        self._measure = measure
        self._headers = Headers(index.text)

    def around(self, block: int) -> Sequence[range]:
        text, edges, breaks = self._index.text, self._index.edges, self._index.breaks
        number = min(bisect_right(breaks, edges[block]), len(breaks) - 1)
        whole = range(breaks[number - 1], breaks[number])
        own = range(edges[block], edges[block + 1])
        if header := self._headers.of(own, whole):
            return [header, whole_lines(text, own, whole)]
        return [range(edge_before(text, own.start, whole.start), edge_after(text, own.stop, whole.stop))]

    def shortened(self, block: int, room: int) -> Sequence[range]:
        *headers, passage = self.around(block)
        kept = [header for header in headers if 2 * len(header) <= room]
        return [*kept, _shortened(self._index.text, passage, self._index.edges[block], room - sum(map(len, kept)))]

    def merged(self, ranges: Sequence[range]) -> Sequence[range]:
        return [range(each.start, each.end) for each in union(Source(part.start, part.stop, 0) for part in ranges)]

    def size(self, ranges: Sequence[range]) -> int:
        if self._measure is None:
            return sum(map(len, ranges))
        return sum(self._measure(f"{self._index.text[part.start : part.stop].strip()}\n\n") for part in ranges)


def _shortened(text: str, passage: range, block_start: int, budget: int) -> range:
    """To `budget` characters around its block, and to whole words if any fit."""
    start = max(passage.start, min(block_start, passage.stop - budget))
    end = min(start + budget, passage.stop)
    if start > passage.start:
        start = text.find(" ", start - 1, end - 1) + 1 or start
    if end < passage.stop:
        end = text.rfind(" ", start + 1, end + 1) + 1 or end
    return range(start, min(end, start + budget))

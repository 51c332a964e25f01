"""From the scores of blocks to whole sentences, within a budget of characters."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass

from .index import TextIndex
from .relevance import best_blocks, spread
from .sentences import TIGHT, edge_after, edge_before
from .words import Scores

_NEIGHBOUR_SHARE = 0.5


@dataclass(frozen=True)
class Source:
    """`text[start:end]` is a passage that the model was shown. Scores compare within one answer."""

    start: int
    end: int
    score: float


def choose_passages(index: TextIndex, scores: Scores, budget: int) -> list[Source]:
    """The best blocks, in the text's order."""
    text = index.text
    edges = index.edges
    breaks = index.breaks
    scores = spread(scores, _NEIGHBOUR_SHARE, 1)
    chosen: list[Source] = []
    for block in best_blocks(scores, budget):
        part = min(bisect_right(breaks, edges[block]), len(breaks) - 1)
        low, high = breaks[part - 1], breaks[part]
        start = edge_before(text, edges[block], low, edges=TIGHT)
        end = edge_after(text, edges[block + 1], high, edges=TIGHT)
        if not chosen and end - start > budget:
            start, end = _shortened(text, range(start, end), edges[block], budget)
        touching = [old for old in chosen if old.start <= end and start <= old.end and low <= old.start < high]
        (merged,) = union([*touching, Source(start, end, float(scores[block]))])
        candidate = [*(old for old in chosen if old not in touching), merged]
        if sum(source.end - source.start for source in candidate) > budget:
            break
        chosen = candidate
    trimmed = (_trim(text, source) for source in sorted(chosen, key=lambda source: source.start))
    return [source for source in trimmed if source.start < source.end]


def union(sources: Iterable[Source]) -> tuple[Source, ...]:
    """In the text's order, with none touching another."""
    joined: list[Source] = []
    for source in sorted(sources, key=lambda source: source.start):
        if joined and source.start <= joined[-1].end:
            last = joined.pop()
            source = Source(last.start, max(last.end, source.end), max(last.score, source.score))
        joined.append(source)
    return tuple(joined)


def _shortened(text: str, passage: range, block_start: int, budget: int) -> tuple[int, int]:
    """To `budget` characters around its block, and to whole words if any fit."""
    start = max(passage.start, min(block_start, passage.stop - budget))
    end = start + budget
    if start > passage.start:
        start = text.find(" ", start - 1, end - 1) + 1 or start
    if end < passage.stop:
        end = text.rfind(" ", start + 1, end + 1) + 1 or end
    return start, min(end, start + budget)


def _trim(text: str, source: Source) -> Source:
    passage = text[source.start : source.end]
    return Source(source.end - len(passage.lstrip()), source.start + len(passage.rstrip()), source.score)

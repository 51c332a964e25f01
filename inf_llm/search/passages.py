"""From the scores of blocks to whole sentences, within a budget of characters."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

SENTENCE_END = re.compile(r"""[.!?؟।]["'”’)\]]*\s+|[。！？][”’」』]*|\n\s*\n""")
_REACH = 160  # Characters by which a block may grow on each side, in search of a sentence's edge.
_NEIGHBOUR_SHARE = 0.5  # An answer often stands just before or after the words that match.


@dataclass(frozen=True)
class Source:
    """`text[start:end]` is a passage that the model was shown. Scores compare within one answer."""

    start: int
    end: int
    score: float


def choose_passages(
    text: str, edges: Sequence[int], breaks: Sequence[int], scores: Tensor, budget: int
) -> list[Source]:
    """The best blocks, in the text's order."""
    padded = pad(scores, (1, 1))
    scores = torch.maximum(scores, _NEIGHBOUR_SHARE * torch.maximum(padded[2:], padded[:-2]))
    chosen: list[Source] = []
    ranked = scores.argsort(descending=True, stable=True)
    for block, score in zip(ranked.tolist(), scores[ranked].tolist(), strict=True):
        part = min(bisect_right(breaks, edges[block]), len(breaks) - 1)
        low, high = breaks[part - 1], breaks[part]
        start, end = _widen(text, edges[block], edges[block + 1], low, high)
        if not chosen and end - start > budget:
            start = max(start, min(edges[block], end - budget))
            end = start + budget
        touching = [old for old in chosen if old.start <= end and start <= old.end and low <= old.start < high]
        merged = Source(
            min([start, *(old.start for old in touching)]),
            max([end, *(old.end for old in touching)]),
            max([score, *(old.score for old in touching)]),
        )
        candidate = [*(old for old in chosen if old not in touching), merged]
        if sum(source.end - source.start for source in candidate) > budget:
            break
        chosen = candidate
    trimmed = (_trim(text, source) for source in sorted(chosen, key=lambda source: source.start))
    return [source for source in trimmed if source.start < source.end]


def _widen(text: str, start: int, end: int, low: int, high: int) -> tuple[int, int]:
    """To the edges of sentences, or failing that of words."""
    first, last = max(start - _REACH, low), min(end + _REACH, high)
    before = [found.end() for found in SENTENCE_END.finditer(text, first, min(start + 1, high))]
    after = SENTENCE_END.search(text, max(end - 1, start), last)
    word_start = first if first == low else text.find(" ", first, start) + 1 or start
    word_end = last if last == high else text.rfind(" ", end, last) + 1 or end
    return before[-1] if before else word_start, after.end() if after else word_end


def _trim(text: str, source: Source) -> Source:
    passage = text[source.start : source.end]
    return Source(source.end - len(passage.lstrip()), source.start + len(passage.rstrip()), source.score)

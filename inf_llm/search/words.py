"""Word matching: BM25 over a text's blocks."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .terms import end_of_word, terms_of

Scores = NDArray[np.float32]  # One for each block.
Mask = NDArray[np.bool_]

_SATURATION = 1.2  # BM25's usual k1.
_SEGMENT = 2048  # Blocks. A text that grows has only its last segment indexed again.


class _Segment(NamedTuple):
    """Each occurrence of a term with its block, sorted by term."""

    terms: NDArray[np.int64]
    blocks: NDArray[np.int32]


class Match(NamedTuple):
    """`clarity` is how much of the query the best block matches, from 0 to 1. A word or two cannot make it clear."""

    scores: Scores
    clarity: float


@dataclass(frozen=True)
class Words:
    """A block is scored together with its two neighbours. Blocks are equally long, so length plays no part."""

    num_blocks: int = 0
    segments: tuple[_Segment, ...] = ()

    @property
    def nbytes(self) -> int:
        return sum(segment.terms.nbytes + segment.blocks.nbytes for segment in self.segments)

    def covering(self, text: str, edges: Sequence[int]) -> Words:
        """The words of a text that is this one's, cut short or continued."""
        num_blocks = len(edges) - 1
        kept = max(min(self.num_blocks, num_blocks) - 1, 0) // _SEGMENT  # The last block's last word may go on.
        firsts = range(kept * _SEGMENT, num_blocks, _SEGMENT)
        added = [_segment(text, edges[first : first + _SEGMENT + 1], first) for first in firsts]
        return Words(num_blocks, (*self.segments[:kept], *added))

    def match(self, query: str, hidden: Mask | None = None) -> Match:
        """The `hidden` blocks score nothing."""
        scores, perfect = np.zeros(self.num_blocks, np.float32), 0.0
        terms = np.fromiter(dict.fromkeys(terms_of(query)), np.int64)
        for found in self._occurrences(terms):
            blocks, counts = self._counts(found)
            rarity = self.rarity(len(blocks))
            scores[blocks] += rarity * counts * (_SATURATION + 1) / (counts + _SATURATION)
            perfect += rarity
        if hidden is not None:
            scores[hidden] = 0
        return Match(scores, min(float(scores.max()) / (perfect + 2 * self.rarity(0)), 1.0))

    def rarity(self, blocks: int) -> float:
        """The weight of a word that this many blocks have."""
        return math.log(1 + (self.num_blocks - blocks + 0.5) / (blocks + 0.5))

    def _occurrences(self, terms: NDArray[np.int64]) -> list[NDArray[np.int32]]:
        parts = [[np.empty(0, np.int32)] for _ in terms]
        for segment in self.segments:
            starts = segment.terms.searchsorted(terms).tolist()
            stops = segment.terms.searchsorted(terms, side="right").tolist()
            for own, start, stop in zip(parts, starts, stops, strict=True):
                own.append(segment.blocks[start:stop])
        return list(map(np.concatenate, parts))

    def _counts(self, found: NDArray[np.int32]) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """The blocks that have a word or lie next to one that does, and how often. A neighbour's counts half."""
        halves = np.bincount(np.concatenate([found, found + 1, found + 1, found + 2]))[1 : self.num_blocks + 1]
        (blocks,) = halves.nonzero()
        return blocks, halves[blocks] / 2


def _segment(text: str, edges: Sequence[int], first: int) -> _Segment:
    """A word belongs to the block in which it starts."""
    terms, totals = array("q"), [0]
    for start, stop in pairwise(end_of_word(text, edge) for edge in edges):
        terms.extend(terms_of(text[start:stop]))
        totals.append(len(terms))
    blocks = np.arange(first, first + len(edges) - 1, dtype=np.int32).repeat(np.diff(totals))
    order = np.argsort(terms)
    return _Segment(np.asarray(terms)[order], blocks[order])

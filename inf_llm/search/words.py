"""Word matching: BM25 over a text's blocks."""

from __future__ import annotations

import functools
import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .terms import end_of_word, terms_of

Scores = NDArray[np.float32]  # One for each block.
Mask = NDArray[np.bool_]

CLEAR = 0.23  # A clarity that most questions about a text reach, and most other requests do not.
_SATURATION = 1.2  # BM25's usual k1. It hardly changes a view, but the `bm25` baseline would not be BM25 without it.
_NEIGHBOUR = 0.5  # What a word counts for in the blocks beside its own.
_UNMATCHED = 2  # Rare words that every query is taken to miss, so that a word or two cannot make it clear.
_SEGMENT = 2048  # Blocks. A text that grows has only its last segment indexed again.


class _Segment(NamedTuple):
    """Each occurrence of a term with its block, sorted by term."""

    terms: NDArray[np.int64]
    blocks: NDArray[np.int32]

    def blocks_with(self, term: int) -> NDArray[np.int32]:
        return self.blocks[self.terms.searchsorted(term) : self.terms.searchsorted(term, side="right")]


class Match(NamedTuple):
    """`clarity` is how much of the query the best block matches, from 0 to 1."""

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
        return self.matcher()(query, hidden)

    def matcher(self, mute: Mask | None = None) -> Callable[[str, Mask | None], Match]:
        """As `match`, for several queries. The words of the `mute` blocks do not count for their neighbours."""
        weighed = functools.cache(functools.partial(self._weighed, mute=mute))

        def match(query: str, hidden: Mask | None) -> Match:
            scores = np.zeros(self.num_blocks, np.float32)
            perfect = 0.0
            for blocks, own, rarity in map(weighed, dict.fromkeys(terms_of(query))):
                scores[blocks] += own
                perfect += rarity
            if hidden is not None:
                scores[hidden] = 0
            return Match(scores, min(float(scores.max()) / (perfect + _UNMATCHED * self.rarity(0)), 1.0))

        return match

    def has(self, term: int) -> bool:
        return any(len(segment.blocks_with(term)) for segment in self.segments)

    def rarity(self, blocks: int) -> float:
        """The weight of a word that this many blocks have."""
        return math.log(1 + (self.num_blocks - blocks + 0.5) / (blocks + 0.5))

    def _weighed(self, term: int, mute: Mask | None) -> tuple[NDArray[np.intp], Scores, float]:
        """The blocks that have it or lie next to one that does, their scores, and its rarity."""
        found = np.concatenate([segment.blocks_with(term) for segment in self.segments])
        found = found if mute is None else found[~mute[found]]
        own = np.bincount(found + 1, minlength=self.num_blocks + 2).astype(np.float32)
        counts = own[1:-1] + _NEIGHBOUR * (own[:-2] + own[2:])
        (blocks,) = np.nonzero(counts > 0)
        rarity = self.rarity(len(blocks))
        return blocks, rarity * (_SATURATION + 1) * counts[blocks] / (counts[blocks] + _SATURATION), rarity


def _segment(text: str, edges: Sequence[int], first: int) -> _Segment:
    """A word belongs to the block in which it starts."""
    terms = array("q")
    totals = [0]
    for start, stop in pairwise(end_of_word(text, edge) for edge in edges):
        terms.extend(terms_of(text[start:stop]))
        totals.append(len(terms))
    blocks = np.arange(first, first + len(edges) - 1, dtype=np.int32).repeat(np.diff(totals))
    order = np.argsort(terms)
    return _Segment(np.asarray(terms)[order], blocks[order])

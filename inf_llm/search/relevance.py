"""How well each block answers a query, by heads and by words together."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .index import PIECE, TextIndex
from .words import Mask, Match, Scores

_SHARPNESS = 2.0  # Multiplies a query's logits, so that one good match outweighs a block of fair ones.
_SHORTLIST = 48  # Pieces. Reading them costs about as much as two small views do.
_USUAL_SHARE = 0.5  # Taking all of it away also takes from passages that draw attention because they state facts.


class Ranker:
    """Scores a text's blocks. In a skimmed text the heads score only the pieces of a `shortlist`.

    At the clarity `clear`, words count as much as heads. The `idle` queries ask for nothing in particular.
    """

    def __init__(
        self,
        index: TextIndex,
        clear: float,
        shortlist: Sequence[int] = (),
        hidden: Mask | None = None,
        idle: Tensor | None = None,
    ) -> None:
        self._clear = clear
        self._keys = index.keys
        self._blocks = np.arange(index.num_blocks)
        if index.is_skimmed:
            self._keys = index.keys.with_parts(*(index.pieces[number] for number in shortlist))
            self._blocks = np.array([n * PIECE + i for n in shortlist for i in range(PIECE)], np.intp)
        self._hidden = torch.from_numpy(self._blocks >= index.num_blocks)
        self._blocks = self._blocks[self._blocks < index.num_blocks]
        if hidden is not None:
            self._hidden[: len(self._blocks)] = torch.from_numpy(hidden[self._blocks])
        # Some blocks draw attention whatever is asked, the first above all.
        self._usual = 0.0 if idle is None or not len(self._blocks) else _USUAL_SHARE * self._by_heads(idle)

    def scores(self, match: Match, queries: Tensor | None) -> Scores:
        """Words find rare names and numbers. Heads alone find what a query puts in other words.

        There the words match only by chance, so they count by how much of the query they match.
        """
        if queries is None or not len(self._blocks):
            return _standardised(match.scores)
        scores = match.clarity / self._clear * _standardised(match.scores)
        by_heads = self._by_heads(queries) - self._usual
        scores[self._blocks] += _standardised(by_heads)
        return scores

    def _by_heads(self, queries: Tensor) -> Scores:
        """A plain mean would follow the head that is surest; in a mean of fourth roots, agreement counts for more."""
        scores: Scores = self._keys.shares(queries * _SHARPNESS, self._hidden).pow(0.25).mean(0).numpy()
        return scores[: len(self._blocks)]


def shortlist_of(matches: Sequence[Match], weights: Sequence[float]) -> list[int]:
    """The pieces of a skimmed text that the heads should read, in order."""
    each = [
        weight * match.scores / max(match.scores.max(), 1e-6) for match, weight in zip(matches, weights, strict=True)
    ]
    scores = np.max(each, 0)
    pieces = np.pad(scores, (0, -len(scores) % PIECE)).reshape(-1, PIECE).max(1)
    return sorted(best_blocks(pieces, _SHORTLIST))


def best_blocks(scores: Scores, count: int) -> list[int]:
    """The best first; of equal ones, the earlier."""
    count = min(count, len(scores))
    (blocks,) = np.nonzero(scores >= np.partition(scores, -count)[-count])
    best: list[int] = blocks[np.argsort(-scores[blocks], kind="stable")][:count].tolist()
    return best


def spread(scores: Scores, share: float, reach: int) -> Scores:
    """An answer often stands just before or after the words that match, so a block passes a `share` of its score on."""
    for _ in range(reach):
        padded = np.pad(scores, 1)
        scores = np.maximum(scores, share * np.maximum(padded[2:], padded[:-2]))
    return scores


def _standardised(scores: Scores) -> Scores:
    standardised: Scores = (scores - scores.mean()) / max(scores.std(), 1e-6)
    return standardised

"""How well each block answers a query, by heads and by words together."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from .heads import HeadIndex
from .words import Match, Scores

_SHARPNESS = 2.0  # Multiplies a query's logits, so that one good match outweighs a block of fair ones.
_CLEAR = 0.3  # The clarity at which words count as much as heads.
_USUAL_SHARE = 0.5  # Taking all of it away also takes from passages that draw attention because they state facts.


def relevance(match: Match, by_heads: Scores | None) -> Scores:
    """Words find rare names and numbers. Heads alone find what a query puts in other words.

    There the words match only by chance, so they count by how much of the query they match.
    """
    if by_heads is None:
        return _standardised(match.scores)
    return match.clarity / _CLEAR * _standardised(match.scores) + _standardised(by_heads)


def head_scores(index: HeadIndex, queries: Tensor, hidden: Tensor | None = None) -> Scores:
    """A plain mean would follow the one head that is surest; in a mean of fourth roots, agreement counts for more."""
    scores: Scores = index.shares(queries * _SHARPNESS, hidden).pow(0.25).mean(0).numpy()
    return scores


def usual_scores(index: HeadIndex, idle: Tensor, hidden: Tensor | None = None) -> Scores:
    """Some blocks draw attention whatever is asked, the first above all. The `idle` queries ask for nothing."""
    return _USUAL_SHARE * head_scores(index, idle, hidden)


def spread(scores: Scores, share: float, reach: int) -> Scores:
    """An answer often stands just before or after the words that match, so a block passes a `share` of its score on."""
    for _ in range(reach):
        padded = np.pad(scores, 1)
        scores = np.maximum(scores, share * np.maximum(padded[2:], padded[:-2]))
    return scores


def _standardised(scores: Scores) -> Scores:
    standardised: Scores = (scores - scores.mean()) / max(scores.std(), 1e-6)
    return standardised

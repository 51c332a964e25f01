"""How well each block answers a question, by heads and by words together."""

from __future__ import annotations

from torch import Tensor

from .heads import HeadIndex
from .words import Words

_SHARPNESS = 2.0  # Multiplies a question's logits, so that one good match outweighs a block of fair ones.
_CLEAR = 0.5  # The clarity at which words count as much as heads.


def relevance(words: Words, question: str, index: HeadIndex, queries: Tensor) -> Tensor:
    """Words find rare names and numbers. Heads alone find what a question puts in other words.

    There the words match only by chance, so they count by how much of the question they match.
    A plain mean would follow the one head that is surest; in a mean of fourth roots, agreement counts for more.
    """
    by_words, clarity = words.match(question)
    if not index.heads:
        return _standardised(by_words)
    return clarity / _CLEAR * _standardised(by_words) + _standardised(
        index.shares(queries * _SHARPNESS).pow(0.25).mean(0)
    )


def _standardised(scores: Tensor) -> Tensor:
    return (scores - scores.mean()) / scores.std(correction=0).clamp_min(1e-6)

"""How well each block of a text suits a question."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from .index import Index
from .lexical import Bm25
from .reader import Head, Reader

_NEIGHBOUR_SHARE = 0.5
_WORD_WEIGHT = 1.0


def score_blocks(
    reader: Reader, heads: Sequence[Head], index: Index, words: Bm25, questions: Sequence[str]
) -> Iterator[Tensor]:
    """The heads' attention, raised where the question's own words stand. It stays whole where none do."""
    for question, attention in zip(questions, reader.attention(index, questions, heads), strict=True):
        matches = words.scores(question)
        yield lift_neighbours(attention.mean(0) * (1 + _WORD_WEIGHT * matches / matches.max().clamp_min(1e-9)))


def lift_neighbours(scores: Tensor) -> Tensor:
    """An answer often stands just before or after the words that match."""
    padded = pad(scores, (1, 1))
    return torch.maximum(scores, _NEIGHBOUR_SHARE * torch.maximum(padded[2:], padded[:-2]))

"""How well each block answers some queries, by heads and by words together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .heads import Part
from .index import SAMPLE, TextIndex
from .queries import Query
from .reading import Reader
from .user import user_scores
from .words import Mask, Scores

_ROOT = 0.25  # A plain mean would follow the head that is surest; in a mean of roots, agreement counts for more.
_WORDS_EQUAL_HEADS = 0.5  # A clarity. Below it, chance matches would crowd out what a query puts in other words.
_SHORTLIST = 24  # Samples. Reading them costs about as much as a view does, and twice as many find no more.


@dataclass(frozen=True)
class Ranking:
    """Each query is searched for apart, so that none can drown the others. The `hidden` blocks are never found.

    With no `reader`, words alone count. A `user_search` takes the place of both.
    """

    index: TextIndex
    queries: Sequence[Query]
    hidden: Mask
    reader: Reader | None = None
    user_search: str | None = None

    @property
    def shortlist(self) -> list[int]:
        """The samples of a skimmed text whose keys `scores` needs, in order."""
        if not (self._uses_heads and self.index.is_skimmed and self.queries):
            return []
        scores = self._joined([query.match.scores for query in self.queries])
        samples = np.pad(scores, (0, -len(scores) % SAMPLE), constant_values=-1).reshape(-1, SAMPLE).max(1)
        return sorted(number for number in best_blocks(samples, _SHORTLIST) if samples[number] >= 0)

    def scores(self, samples: Mapping[int, Part]) -> Scores:
        """From 0 to 1, and -1 for a block that is hidden."""
        if self.user_search:
            return self._joined(
                [user_scores(self.user_search, query.wording.text, self.index) for query in self.queries]
            )
        if not (self.reader and self._uses_heads and self.queries):
            return self._joined([query.match.scores for query in self.queries])
        heads = _Heads(self.index, self.hidden, {number: samples[number] for number in self.shortlist})
        vectors = self.reader.queries([query.wording.text for query in self.queries], self.index.keys.heads)
        each = []
        for query, own in zip(self.queries, vectors, strict=True):
            # Words find rare names and numbers. Heads alone find what a query puts in other words.
            scores = _weight_of_words(query) * standardised(query.match.scores)
            scores[heads.blocks] += standardised(heads.scores(own))
            each.append(scores)
        return self._joined(each)

    @property
    def _uses_heads(self) -> bool:
        return bool(self.reader and self.index.keys.heads and not self.user_search and not self.hidden.all())

    def _joined(self, each: Sequence[Scores]) -> Scores:
        """A query's best block scores as the query weighs against the likeliest."""
        best = max((query.weight for query in self.queries), default=0)
        joined = np.zeros(self.index.num_blocks, np.float32)
        for query, own in zip(self.queries, each, strict=True):
            weight = query.weight / best if best else 1.0
            joined = np.maximum(joined, weight * own / own.max(initial=1e-6, where=~self.hidden))
        joined[self.hidden] = -1
        return joined


class _Heads:
    """Scores the `blocks` that have keys: all, or those of a skimmed text's `samples`."""

    def __init__(self, index: TextIndex, hidden: Mask, samples: Mapping[int, Part]) -> None:
        self._keys = index.keys.with_parts(*samples.values())
        read = np.arange(index.keys.num_blocks)
        if samples:
            read = np.array([number * SAMPLE + i for number in samples for i in range(SAMPLE)])
        self._is_hidden = np.append(hidden, [True] * SAMPLE)[read]  # The last sample may be short.
        self.blocks = read[~self._is_hidden]

    def scores(self, queries: Tensor) -> Scores:
        shares = self._keys.shares(queries, torch.from_numpy(self._is_hidden))
        scores: Scores = shares.pow(_ROOT).mean(0).numpy()[~self._is_hidden]
        return scores


def _weight_of_words(query: Query) -> float:
    return query.match.clarity / _WORDS_EQUAL_HEADS


def best_blocks(scores: Scores, count: int) -> list[int]:
    """The best first; of equal ones, the earlier."""
    count = min(count, len(scores))
    if not count:
        return []
    (blocks,) = np.nonzero(scores >= np.partition(scores, -count)[-count])
    best: list[int] = blocks[np.argsort(-scores[blocks], kind="stable")][:count].tolist()
    return best


def standardised(scores: Scores) -> Scores:
    deviations: Scores = (scores - scores.mean()) / max(scores.std(), 1e-6)
    return deviations

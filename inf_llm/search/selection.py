"""The passages that fill a view."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .frame import Frame
from .heads import BLOCK_SIZE
from .index import TextIndex
from .passages import Source, best_blocks
from .prompt import Prompt
from .query import Asker, Parts, Probe, Query
from .relevance import head_scores, relevance, spread, usual_scores
from .words import Mask, Scores

_NEIGHBOUR_SHARE, _NEIGHBOURS = 0.6, 2  # A clear winner is read with the paragraph around it.
_COPIED = 16  # Tokens. A reply whose last are this many of the text's is copying it.
_MISSES = 3  # Passages that may prove too long before the view counts as full.
_CLEAR = 0.25  # Most questions about a text are clearer than this, and requests for a summary not half as clear.
_COVER_SCORE = 0.9  # At most. The likeliest query's best block still comes first: heads may have found it.
_COVER_BLOCKS = 256
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples fall evenly between 0 and 1, however many of them are taken.


@dataclass(frozen=True)
class Selection:
    """The ranges that a view is made of; those of them that were found; and the queries, the likeliest first."""

    seen: Sequence[range]
    sources: Sequence[Source]
    queries: Sequence[Parts]


@dataclass(frozen=True)
class Search:
    """For one view. The `idle` queries are those of a request that asks for nothing in particular."""

    prompt: Prompt
    frame: Frame
    index: TextIndex
    probe: Callable[[Sequence[int]], Probe]
    idle: Tensor | None

    def select(self, size: int, request: Parts, reply_room: int) -> Selection:
        """For a view of `size` tokens. A `request` is given once the reply has begun."""
        hidden = self._hidden()
        if hidden.all():
            return Selection(self.frame.ranges, (), ())
        asker = Asker(self.prompt, lambda text: self.index.words.match(text, hidden), self.probe)
        queries = asker.during_the_reply(request) if request else asker.at_the_prompt(self.frame.message)
        scores = np.maximum(self._by_queries(queries, hidden), _coverage(hidden, queries[:1] if request else queries))
        if request:
            scores = np.maximum(scores, self._following_on(reply_room))
        seen, sources = self._fill(np.where(hidden, -1, scores), size)
        return Selection(seen, sources, [query.parts for query in queries])

    def _hidden(self) -> Mask:
        """The blocks that the frame shows anyway. A query would find itself there."""
        hidden = np.zeros(self.index.num_blocks, bool)
        for tokens in self.frame.ranges:
            hidden[(tokens.start + BLOCK_SIZE // 2) // BLOCK_SIZE : (tokens.stop + BLOCK_SIZE // 2) // BLOCK_SIZE] = (
                True
            )
        return hidden

    def _by_queries(self, queries: Sequence[Query], hidden: Mask) -> Scores:
        """The likeliest query's best block scores 1."""
        keys, mask = self.index.keys, torch.from_numpy(hidden)
        usual = 0.0 if self.idle is None else usual_scores(keys, self.idle, mask)
        best = max([query.weight for query in queries], default=0.0) or 1.0
        scores = np.zeros(len(hidden), np.float32)
        for query in queries:
            by_heads = None if query.vectors is None else head_scores(keys, query.vectors, mask) - usual
            own = np.where(hidden, 0, relevance(query.match, by_heads))
            # With the root, a less likely query's best block comes before the likeliest's fourth.
            scores = np.maximum(scores, own / max(own.max(), 1e-6) * (query.weight / best) ** 0.5)
        return spread(scores, _NEIGHBOUR_SHARE, _NEIGHBOURS)

    def _following_on(self, count: int) -> Scores:
        """If the reply is copying the text, the next `count` tokens of that come before all else."""
        scores, ids = np.zeros(self.index.num_blocks, np.float32), self.prompt.ids
        at = _find(ids, ids[-_COPIED:], self.index.num_blocks * BLOCK_SIZE)
        if at is not None:
            blocks = scores[at // BLOCK_SIZE : (at + _COPIED + count) // BLOCK_SIZE + 1]
            blocks[:] = np.linspace(2, 1.5, len(blocks))
        return scores

    def _fill(self, scores: Scores, size: int) -> tuple[list[range], list[Source]]:
        turns, seen, misses = self.prompt.turns, self.frame.ranges, 0
        found: list[Source] = []
        for block in best_blocks(scores, size):
            if scores[block] < 0 or misses == _MISSES:
                break
            own = range(block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE)
            passage = self.prompt.widened(own)
            passage = range(max(passage.start, self.frame.ranges[0].stop), min(passage.stop, self.frame.end.start))
            if not found:  # The best is taken even if only a part of it fits.
                passage = self._fitting(passage, own, size - turns.size(seen))
            more = turns.merged([*seen, passage])
            if turns.size(more) > size:
                misses += 1
                continue
            seen = more
            found += [Source(part.start, part.stop, float(scores[block])) for part in turns.texts_in(passage)]
        return seen, found

    def _fitting(self, passage: range, block: range, room: int) -> range:
        turns = self.prompt.turns
        turn = turns.at(block.start)
        room -= len(turn.header) + len(turn.footer) + 2 * len(turns.markup.separator)
        if len(passage) <= room:
            return passage
        start = max(passage.start, min(block.start, passage.stop - room))
        return turns.within_bodies(range(start, start + max(room, 0)))


def _coverage(hidden: Mask, queries: Sequence[Query]) -> Scores:
    """Where no query is clear, as for a summary, the room is spread over the text, with more at its start."""
    total = sum(query.weight for query in queries)
    clarity = sum(query.weight * query.match.clarity for query in queries) / total if total else 0.0
    (blocks,) = np.nonzero(~hidden)
    ranks = np.arange(_COVER_BLOCKS)
    places = ((ranks * _GOLDEN % 1) ** 3 * len(blocks)).astype(int)  # The cube puts half of them in the first eighth.
    scores = np.zeros(len(hidden), np.float32)
    np.maximum.at(scores, blocks[places], _COVER_SCORE * max(1 - clarity / _CLEAR, 0) * (1 - ranks / _COVER_BLOCKS))
    return scores


def _find(ids: Sequence[int], wanted: Sequence[int], stop: int) -> int | None:
    """Where `wanted` first stands before `stop`."""
    tokens = np.asarray(ids)[:stop]
    (starts,) = np.nonzero(tokens[: max(len(tokens) - len(wanted) + 1, 0)] == wanted[0])
    for offset, token in enumerate(wanted):
        starts = starts[tokens[starts + offset] == token]
    return int(starts[0]) if len(starts) else None

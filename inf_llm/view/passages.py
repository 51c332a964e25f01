"""The passages that fill a view."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ..search.heads import BLOCK_SIZE, Part
from ..search.index import PIECE, TextIndex
from ..search.passages import Source
from ..search.relevance import Ranker, best_blocks, shortlist_of, spread
from ..search.user import user_scores
from ..search.words import Mask, Match, Scores
from .frame import Frame
from .prompt import Prompt
from .requests import Asker, Parts, Probe, Query

_NEIGHBOUR_SHARE = 0.6  # A clear winner is read with the paragraph around it.
_NEIGHBOURS = 2
_WORDS_EQUAL_HEADS = 0.3  # A clarity. It is lower than a Document's, since a query here may be no question at all.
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


class Search:
    """For one view. Making it finds the queries; a `request` is given once the reply has begun."""

    def __init__(
        self,
        prompt: Prompt,
        frame: Frame,
        index: TextIndex,
        probe: Callable[[Sequence[int]], Probe],
        request: Parts,
        user_search: str | None = None,
    ) -> None:
        self.prompt = prompt
        self.frame = frame
        self.index = index
        self._user_search = user_search
        self._is_replying = bool(request)
        # The frame shows these blocks anyway, and a query would find itself there.
        self._hidden = np.zeros(index.num_blocks, bool)
        for tokens in frame.ranges:
            first, stop = ((edge + BLOCK_SIZE // 2) // BLOCK_SIZE for edge in (tokens.start, tokens.stop))
            self._hidden[first:stop] = True
        self._queries: list[Query] = []
        if not self._hidden.all():
            asker = Asker(prompt, _as_if_clear if user_search else index.words.matcher(self._hidden), probe)
            self._queries = asker.during_the_reply(request) if request else asker.at_the_prompt(frame.message)
        # With the root, a less likely query's best block comes before the likeliest's fourth.
        best = max([query.weight for query in self._queries], default=0.0) or 1.0
        self._weights = [(query.weight / best) ** 0.5 for query in self._queries]

    @functools.cached_property
    def shortlist(self) -> list[int]:
        """The pieces whose keys `select` needs. One that the index has only a half of is left out."""
        if self._user_search or not (self.index.is_skimmed and self._queries):
            return []
        pieces = shortlist_of([query.match for query in self._queries], self._weights)
        return [number for number in pieces if (number + 1) * PIECE <= self.index.num_blocks]

    def select(self, reply_room: int, idle: Tensor | None, pieces: Mapping[int, Part]) -> Selection:
        """For a view that `reply_room` more tokens may follow."""
        if self._hidden.all():
            return Selection(self.frame.ranges, (), ())
        if self._user_search:
            scores = np.zeros(self.index.num_blocks, np.float32)
            each = [user_scores(self._user_search, query.text, self.index) for query in self._queries]
        else:
            scores = _coverage(self._hidden, self._queries[:1] if self._is_replying else self._queries)
            ranker = Ranker(self.index.with_pieces(pieces), _WORDS_EQUAL_HEADS, self.shortlist, self._hidden, idle)
            each = [ranker.scores(query.match, query.vectors) for query in self._queries]
        for own, weight in zip(each, self._weights, strict=True):
            own[self._hidden] = 0
            scores = np.maximum(scores, spread(weight * own / max(own.max(), 1e-6), _NEIGHBOUR_SHARE, _NEIGHBOURS))
        if self._is_replying:
            scores = np.maximum(scores, self._following_on(reply_room))
        seen, sources = self._fill(np.where(self._hidden, -1, scores), self.frame.size)
        return Selection(seen, sources, [query.parts for query in self._queries])

    def _following_on(self, count: int) -> Scores:
        """If the reply is copying the text, the next `count` tokens of that come before all else."""
        scores = np.zeros(self.index.num_blocks, np.float32)
        ids = self.prompt.ids
        at = _find(ids, ids[-_COPIED:], self.index.num_blocks * BLOCK_SIZE)
        if at is not None:
            blocks = scores[at // BLOCK_SIZE : (at + _COPIED + count) // BLOCK_SIZE + 1]
            blocks[:] = np.linspace(2, 1.5, len(blocks))
        return scores

    def _fill(self, scores: Scores, size: int) -> tuple[list[range], list[Source]]:
        turns = self.prompt.turns
        seen = self.frame.ranges
        misses = 0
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


def _as_if_clear(query: str) -> Match:
    """A user's search may find what shares no word with the text, so there attention alone says what is asked."""
    return Match(np.zeros(0, np.float32), 1.0)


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

"""The passages that fill a view."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..search.heads import BLOCK_SIZE, Part
from ..search.index import TextIndex
from ..search.ranking import Query, Ranking
from ..search.reading import Reader
from ..search.selection import Source, select
from ..search.words import CLEAR, Mask, Match, Scores
from .frame import Frame
from .prompt import Prompt
from .requests import Asker, Parts, Probe

_COPIED = BLOCK_SIZE // 2  # Tokens. A reply whose last are this many of the text's is copying it.
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples fall evenly between 0 and 1, however many of them are taken.


@dataclass(frozen=True)
class Selection:
    """The ranges that a view is made of; those of them that were found; and the queries, the likeliest first."""

    seen: Sequence[range]
    sources: Sequence[Source]
    queries: Sequence[Parts]


@dataclass(frozen=True)
class Means:
    """Of a search: see `Ranking`."""

    probe: Probe
    reader: Reader | None
    user_search: str | None


class Search:
    """For one view. Making it finds the queries; the `standing` one is given once the reply has begun."""

    def __init__(self, prompt: Prompt, frame: Frame, index: TextIndex, means: Means, standing: Parts) -> None:
        self.prompt = prompt
        self._frame = frame
        self._is_replying = bool(standing)
        shown = _blocks_of(frame.ranges, index)
        self._requests = []
        if not shown.all():
            asker = Asker(prompt, _as_if_clear if means.user_search else _matcher(index, shown), means.probe)
            self._requests = asker.during_the_reply(standing) if standing else asker.at_the_prompt(frame.message)
        queries = [request.query for request in self._requests]
        self.ranking = Ranking(index, queries, shown, means.reader, means.user_search)

    def select(self, reply_room: int, samples: Mapping[int, Part]) -> Selection:
        """For a view that `reply_room` more tokens may follow."""
        scores = self.ranking.scores(samples)
        if self._is_replying:
            self._follow_on(scores, reply_room)
        room = _Room(self.prompt, self._frame)
        if self._requests:
            _cover(scores, self.ranking.queries[: 1 if self._is_replying else None], room.blocks)
        for request in self._requests[:1]:  # Long instructions may have pushed it out of the frame.
            room.add(request.parts)
        sources = select(scores, room)
        return Selection(room.seen, sources, [request.parts for request in self._requests])

    def _follow_on(self, scores: Scores, count: int) -> None:
        """If the reply is copying the text, the next `count` tokens of that come before all else."""
        ids = self.prompt.ids
        at = _find(ids, ids[-_COPIED:], len(scores) * BLOCK_SIZE)
        if at is not None:
            blocks = scores[at // BLOCK_SIZE : (at + _COPIED + count) // BLOCK_SIZE + 1]
            blocks[blocks >= 0] = 2


class _Room:
    """In tokens. It starts with the frame."""

    def __init__(self, prompt: Prompt, frame: Frame) -> None:
        self.seen = frame.ranges
        self.blocks = 2 * frame.size // BLOCK_SIZE + 1  # Some will not fit.
        self._prompt = prompt
        self._frame = frame

    def add(self, ranges: Parts) -> bool:
        turns = self._prompt.turns
        more = turns.merged([*self.seen, *ranges])
        if fits := turns.size(more) <= self._frame.size:
            self.seen = more
        return fits

    def take(self, block: int, must: bool) -> Sequence[range]:
        own = range(block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE)
        passage = self._prompt.widened(own)
        passage = range(max(passage.start, self._frame.ranges[0].stop), min(passage.stop, self._frame.end.start))
        if must:
            passage = self._fitting(passage, own)
        return self._prompt.turns.texts_in(passage) if self.add([passage]) else ()

    def _fitting(self, passage: range, block: range) -> range:
        turns = self._prompt.turns
        turn = turns.at(block.start)
        room = self._frame.size - turns.size(self.seen)
        room -= len(turn.header) + len(turn.footer) + 2 * len(turns.markup.separator)
        if len(passage) <= room:
            return passage
        start = max(passage.start, min(block.start, passage.stop - room))
        return turns.within_bodies(range(start, start + max(room, 0)))


def _cover(scores: Scores, queries: Sequence[Query], count: int) -> None:
    """Where no query is clear, as for a summary, `count` blocks from all over the text come before chance matches."""
    total = sum(query.weight for query in queries)
    clarity = sum(query.weight * query.match.clarity for query in queries) / total if total else 0.0
    (blocks,) = np.nonzero(scores >= 0)
    ranks = np.arange(count)
    places = ((ranks * _GOLDEN % 1) ** 3 * len(blocks)).astype(int)  # The cube puts half of them in the first eighth.
    np.maximum.at(scores, blocks[places], (1 - clarity / CLEAR) * (1 - (ranks + 1) / count))


def _blocks_of(ranges: Parts, index: TextIndex) -> Mask:
    """Those that lie mostly within them."""
    blocks = np.zeros(index.num_blocks, bool)
    for tokens in ranges:
        first, stop = ((edge + BLOCK_SIZE // 2) // BLOCK_SIZE for edge in (tokens.start, tokens.stop))
        blocks[first:stop] = True
    return blocks


def _matcher(index: TextIndex, shown: Mask) -> Callable[[str, Parts], Match]:
    match = index.words.matcher()

    def apart_from_itself(text: str, parts: Parts) -> Match:
        hidden = shown.copy()
        for tokens in parts:  # Its words count in the blocks beside it too.
            hidden[max(tokens.start // BLOCK_SIZE - 1, 0) : (tokens.stop - 1) // BLOCK_SIZE + 2] = True
        return match(text, hidden)

    return apart_from_itself


def _as_if_clear(text: str, parts: Parts) -> Match:
    """A user's search may find what shares no word with the text, so there attention alone says what is asked."""
    return Match(np.zeros(0, np.float32), 1.0)


def _find(ids: Sequence[int], wanted: Sequence[int], stop: int) -> int | None:
    """Where `wanted` first stands before `stop`."""
    tokens = np.asarray(ids)[:stop]
    (starts,) = np.nonzero(tokens[: max(len(tokens) - len(wanted) + 1, 0)] == wanted[0])
    for offset, token in enumerate(wanted):
        starts = starts[tokens[starts + offset] == token]
    return int(starts[0]) if len(starts) else None

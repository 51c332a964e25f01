"""The passages that fill a view."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..search.heads import BLOCK_SIZE, Part
from ..search.index import TextIndex
from ..search.queries import Matcher, Query, Wording
from ..search.ranking import Ranking
from ..search.reading import Reader
from ..search.room import Room
from ..search.selection import Source
from ..search.words import CLEAR, Mask, Match, Scores
from .frame import Frame
from .prompt import Prompt
from .requests import Asker, Parts, Probe

_COPIED = BLOCK_SIZE // 2  # Tokens. A reply whose last are this many of the text's is copying it.
_STRONG = 2 / 3  # Of the best block's score. A block with one of its two rare words has half.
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
        queries = []
        if not shown.all():
            asker = Asker(prompt, _as_if_clear if means.user_search else _matcher(index, shown), means.probe)
            queries = asker.during_the_reply(standing) if standing else asker.at_the_prompt(frame.message)
        self.ranking = Ranking(index, queries, shown, means.reader, means.user_search)

    def select(self, reply_room: int, samples: Mapping[int, Part]) -> Selection:
        """For a view that `reply_room` more tokens may follow."""
        queries = self.ranking.queries
        scores = self.ranking.scores(samples)
        if self._is_replying:
            self._follow_on(scores, reply_room)
        room = Room(_Passages(self.prompt, self._frame), self._frame.size, self._frame.ranges)
        tries = 2 * room.size // BLOCK_SIZE + 1  # Some will not fit.
        if queries:
            _cover(scores, queries[: 1 if self._is_replying else None], tries)
            room.add(queries[0].wording.parts)  # Long instructions may have pushed it out of the frame.
        sources = [
            Source(part.start, part.stop, source.score)
            for source in room.fill(scores, tries)
            for part in self.prompt.turns.texts_in(range(source.start, source.end))
        ]
        return Selection(room.held, sources, [query.wording.parts for query in queries])

    def is_settled_by(self, found: Selection) -> bool:
        """Whether the request points to some places, and to so few that these passages hold them all."""
        request = next((query for query in self.ranking.queries if query.wording.attention == 1), None)
        return request is not None and self._holds_the_places_of(request, found)

    def is_answered_by(self, found: Selection) -> bool:
        """The same for the likeliest query, which must share more than a chance word with the text."""
        query = next(iter(self.ranking.queries), None)
        return query is not None and query.match.clarity >= CLEAR and self._holds_the_places_of(query, found)

    def _holds_the_places_of(self, query: Query, found: Selection) -> bool:
        if not len(query.match.scores):  # Under a user's search, words point nowhere.
            return False
        scores = query.match.scores - np.median(query.match.scores)  # Nor do words that stand everywhere.
        beside = np.pad(scores, 1)
        (peaks,) = np.nonzero((scores > _STRONG * scores.max()) & (scores >= np.maximum(beside[:-2], beside[2:])))
        return bool(len(peaks) and _blocks_of(found.seen, self.ranking.index)[peaks].all())

    def _follow_on(self, scores: Scores, count: int) -> None:
        """If the reply is copying the text, the next `count` tokens of that come before all else."""
        ids = self.prompt.ids
        at = _find(ids, ids[-_COPIED:], len(scores) * BLOCK_SIZE)
        if at is not None:
            blocks = scores[at // BLOCK_SIZE : (at + _COPIED + count) // BLOCK_SIZE + 1]
            blocks[blocks >= 0] = 2


@dataclass(frozen=True)
class _Passages:
    """Of a prompt, in tokens. They lie between the frame's opening and its end, and keep the turns well formed."""

    prompt: Prompt
    frame: Frame

    def around(self, block: int) -> Sequence[range]:
        passage = self.prompt.widened(range(block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE))
        return [range(max(passage.start, self.frame.ranges[0].stop), min(passage.stop, self.frame.end.start))]

    def shortened(self, block: int, room: int) -> Sequence[range]:
        turns = self.prompt.turns
        turn = turns.at(block * BLOCK_SIZE)
        room -= len(turn.header) + len(turn.footer) + 2 * len(turns.markup.separator)
        (passage,) = self.around(block)
        start = max(passage.start, min(block * BLOCK_SIZE, passage.stop - room))
        return [turns.within_bodies(range(start, min(start + max(room, 0), passage.stop)))]

    def merged(self, ranges: Sequence[range]) -> Sequence[range]:
        return self.prompt.turns.merged(ranges)

    def size(self, ranges: Sequence[range]) -> int:
        return self.prompt.turns.size(ranges)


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


def _matcher(index: TextIndex, shown: Mask) -> Matcher:
    match = index.words.matcher(mute=shown)

    def apart_from_itself(wording: Wording) -> Match:
        hidden = shown.copy()
        for tokens in wording.parts:  # Its words count in the blocks beside it too.
            hidden[max(tokens.start // BLOCK_SIZE - 1, 0) : (tokens.stop - 1) // BLOCK_SIZE + 2] = True
        return match(wording.text, hidden)

    return apart_from_itself


def _as_if_clear(wording: Wording) -> Match:
    """A user's search may find what shares no word with the text, so there attention alone says what is asked."""
    return Match(np.zeros(0, np.float32), 1.0)


def _find(ids: Sequence[int], wanted: Sequence[int], stop: int) -> int | None:
    """Where `wanted` first stands before `stop`."""
    tokens = np.asarray(ids)[:stop]
    (starts,) = np.nonzero(tokens[: max(len(tokens) - len(wanted) + 1, 0)] == wanted[0])
    for offset, token in enumerate(wanted):
        starts = starts[tokens[starts + offset] == token]
    return int(starts[0]) if len(starts) else None

"""What a prompt asks.

A request stands near one end of the user's last message, but so does the text that it is about. The reply's first
position attends to the request, and the request's words meet somewhere in the text. Neither sign is sure, so the
likeliest few sentences all become queries.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..search.heads import BLOCK_SIZE
from ..search.ranking import Query
from ..search.words import Match
from .prompt import Prompt

_NEAR_END = 256  # Tokens in which a request is looked for, and half as many at the start. They bound the probe's cost.
_LONGEST = 2 * BLOCK_SIZE  # Tokens of a sentence that count. A longer one is known by its end.
_MOST = 4  # Queries. A view at a small budget has room for about as many passages.

Parts = Sequence[range]
Probe = Callable[[Sequence[int]], Sequence[float]]  # What each token of a short prompt gets from the last ones.


class Request(NamedTuple):
    """A query, and the ranges of the row's tokens that it was made of."""

    parts: Parts
    query: Query


def by_nearness(ids: Sequence[int]) -> list[float]:
    """Where no heads are known: a request usually stands near the end."""
    return [0.5 ** (distance / BLOCK_SIZE) for distance in range(len(ids), 0, -1)]


@dataclass(frozen=True)
class Asker:
    """Makes requests of a prompt, the likeliest first. It can `match` a text's words anywhere but in its own parts."""

    prompt: Prompt
    match: Callable[[str, Parts], Match]
    probe: Probe

    def at_the_prompt(self, message: range) -> list[Request]:
        prompt = self.prompt
        turns = prompt.turns
        whole = range(len(prompt.ids))
        ends = [prompt.head(message, _NEAR_END // 2), prompt.tail(message, _NEAR_END), prompt.tail(whole, _LONGEST)]
        before = self._sentence_before(message)
        probed = turns.merged([*ends, *before])
        attention = self._attention(probed)
        sentences = [part[-_LONGEST:] for tokens in probed for part in prompt.sentences(tokens)]
        sentences = [part for part in sentences if part.start >= message.start and prompt.text(part).strip()]
        last_turn = turns[len(turns) - 1]
        if turns.at(message.start) is not last_turn:  # The reply's first words ask nothing.
            sentences = [part for part in sentences if part.start < last_turn.header.start]
        requests = []
        for sentence in sentences:
            share = sum(attention[at] for at in sentence)
            requests.append(self._request([sentence], share))
            if before and sentence.start in message:  # A follow-up leans on what was last said.
                requests.append(self._request([*before, sentence], share))
        return sorted(requests, key=lambda each: (-each.query.weight, -each.query.attention))[:_MOST]

    def during_the_reply(self, standing: Parts) -> list[Request]:
        """The request still stands, and the reply's latest words tell which part of it is being met."""
        latest = self.prompt.turns.texts_in(range(len(self.prompt.ids))[-BLOCK_SIZE:])
        return [self._request(parts, 1.0) for parts in (standing, latest) if parts]

    def _sentence_before(self, message: range) -> list[range]:
        """The last of the turn before, unless that is the system's."""
        turns = self.prompt.turns
        number = turns.number_at(message.start)
        if turns.first_user is None or number <= turns.first_user:
            return []
        sentences = self.prompt.sentences(turns[number - 1].body[-_LONGEST:])
        return [part for part in sentences if self.prompt.text(part).strip()][-1:]

    def _request(self, parts: Parts, attention: float) -> Request:
        text = " ".join(map(self.prompt.text, parts))
        return Request(parts, Query(text, self.match(text, parts), attention))

    def _attention(self, ranges: Parts) -> dict[int, float]:
        """By token, when these ranges are read as a short prompt of their own."""
        prompt = self.prompt
        places: dict[int, int] = {}
        stop = ranges[0].start
        ids = [prompt.ids[at] for at in prompt.turns.at(stop).header if at < stop]
        for tokens in ranges:
            ids += prompt.turns.bridge(stop, tokens.start)
            places.update(zip(tokens, range(len(ids), len(ids) + len(tokens)), strict=True))
            ids += prompt.ids[tokens.start : tokens.stop]
            stop = tokens.stop
        attention = [0.0, *self.probe(ids)[1:]]  # It rests on the first token, whatever that says.
        return {at: attention[place] for at, place in places.items()}

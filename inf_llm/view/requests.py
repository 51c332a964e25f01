"""What a prompt asks.

A request stands near one end of the user's last message, but so does the text that it is about. The reply's first
position attends to the request, and the request's words meet somewhere in the text. Neither sign is sure, so the
likeliest few sentences all become queries.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..search.heads import BLOCK_SIZE
from ..search.queries import Matcher, Query, Wording, queries_for
from .prompt import Prompt

_NEAR_END = 256  # Tokens in which a request is looked for, and half as many at the start. They bound the probe's cost.
_LONGEST = 2 * BLOCK_SIZE  # Tokens of a sentence that count. A longer one is known by its end.

Parts = Sequence[range]
Probe = Callable[[Sequence[int]], Sequence[float]]  # What each token of a short prompt gets from the last ones.


def by_nearness(ids: Sequence[int]) -> list[float]:
    """Where no heads are known: a request usually stands near the end."""
    return [0.5 ** (distance / BLOCK_SIZE) for distance in range(len(ids), 0, -1)]


@dataclass(frozen=True)
class Asker:
    """Makes queries of a prompt, the likeliest first. It can `match` a wording anywhere but in its own parts."""

    prompt: Prompt
    match: Matcher
    probe: Probe

    def at_the_prompt(self, message: range) -> list[Query]:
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
        drawn = [sum(attention[at] for at in part) for part in sentences]
        most = max([*drawn, 1e-30])
        wordings = [self._wording([part], own / most) for part, own in zip(sentences, drawn, strict=True)]
        return queries_for(wordings, [self._wording([part]) for part in before], self.match)

    def during_the_reply(self, standing: Parts) -> list[Query]:
        """The request still stands, and the reply's latest words tell which part of it is being met."""
        latest = self.prompt.turns.texts_in(range(len(self.prompt.ids))[-BLOCK_SIZE:])
        wordings = [self._wording(parts) for parts in (standing, latest) if parts]
        return [Query(wording, self.match(wording)) for wording in wordings]

    def _sentence_before(self, message: range) -> list[range]:
        """The last of the turn before, unless that is the system's."""
        turns = self.prompt.turns
        number = turns.number_at(message.start)
        if turns.first_user is None or number <= turns.first_user:
            return []
        sentences = self.prompt.sentences(turns[number - 1].body[-_LONGEST:])
        return [part for part in sentences if self.prompt.text(part).strip()][-1:]

    def _wording(self, parts: Parts, attention: float = 1.0) -> Wording:
        return Wording(" ".join(map(self.prompt.text, parts)), parts, attention)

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

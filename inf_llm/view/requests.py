"""What a prompt asks.

A request stands near one end of the user's last message, but so does the text that it is about. The reply's first
position attends to the request, and the request's words meet somewhere in the text. Neither sign is sure, so the
likeliest few sentences are each searched for, apart: in one query, any of them could drown the others.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..search.words import Match
from .prompt import Prompt

# Tokens at a message's start and end in which a request is looked for. They bound the cost of the probe.
_NEAR_START = 128
_NEAR_END = 256
_LONGEST = 64  # Tokens of a sentence that count. A longer one is known by its end.
_LATEST = 32  # Tokens that tell what a text or a reply is about just now.
_MOST = 4  # Queries. A view at a small budget has room for about as many passages.
LEAST_CLARITY = 0.05  # Keeps attention in play where no word matches.
_LAST_SENTENCE = 0.2  # The least share of attention that it is credited with, since most requests stand there.
_WITH_CONTEXT = 1.5  # More words make a match less clear, so a follow-up with its context would lose to itself.

Parts = Sequence[range]


class Probe(NamedTuple):
    """For T tokens: the `attention` [T] that each gets from the last, and the retrieval heads' `queries` [H, T, D]."""

    attention: Tensor
    queries: Tensor | None


@dataclass(frozen=True)
class Query:
    """Ranges of the row's tokens, with their match by words and their heads' queries.

    `attention` is its share of what the last position gives the message.
    """

    parts: Parts
    text: str
    match: Match
    vectors: Tensor | None
    attention: float

    @property
    def weight(self) -> float:
        """Squared, clarity tells a request from the instructions around it, which get attention too."""
        return float(self.attention * (LEAST_CLARITY + self.match.clarity) ** 2)


def by_nearness(ids: Sequence[int]) -> Probe:
    """Where no heads are known: a request usually stands near the end."""
    return Probe(0.5 ** (torch.arange(len(ids), 0, -1, dtype=torch.float32, device="cpu") / _LATEST), None)


@dataclass(frozen=True)
class Asker:
    """Makes queries of a prompt, the likeliest first. It can `match` words, and `probe` the model with some ids."""

    prompt: Prompt
    match: Callable[[str], Match]
    probe: Callable[[Sequence[int]], Probe]

    def at_the_prompt(self, message: range) -> list[Query]:
        prompt = self.prompt
        turns = self.prompt.turns
        whole = range(len(self.prompt.ids))
        ranges = [prompt.head(message, _NEAR_START), prompt.tail(message, _NEAR_END), prompt.tail(whole, _LONGEST)]
        before = self._sentence_before(message)
        probed = _Probed(prompt, [*ranges, *before], self.probe)

        sentences = [part[-_LONGEST:] for tokens in probed.ranges for part in prompt.sentences(tokens)]
        sentences = [part for part in sentences if part.start >= message.start and prompt.text(part).strip()]
        last_turn = turns[len(turns) - 1]
        if turns.at(message.start) is not last_turn:  # The reply's first words ask nothing.
            sentences = [part for part in sentences if part.start < last_turn.header.start]
        total = sum(probed.attention(part) for part in sentences) or 1.0
        last = [sentence for sentence in sentences if sentence.start in message][-1:]
        queries = []
        for sentence in sentences:
            share = max(probed.attention(sentence) / total, _LAST_SENTENCE if sentence in last else 0)
            queries.append(self._query([sentence], probed, share))
            if before and sentence.start in message:  # A follow-up leans on what was last said.
                queries.append(self._query([*before, sentence], probed, share * _WITH_CONTEXT))
        return sorted(queries, key=lambda query: -query.weight)[:_MOST]

    def during_the_reply(self, request: Parts) -> list[Query]:
        """The request still stands, and the reply's latest words tell which part of it is being met."""
        length = len(self.prompt.ids)
        latest = self.prompt.turns.texts_in(range(max(length - _LATEST, 0), length))
        probed = _Probed(self.prompt, [*request, range(max(length - _LONGEST, 0), length)], self.probe)
        return [self._query(parts, probed, 0.5) for parts in (request, latest) if parts]

    def _sentence_before(self, message: range) -> list[range]:
        """The last of the turn before, unless that is the system's."""
        turns = self.prompt.turns
        number = turns.number_at(message.start)
        if turns.first_user is None or number <= turns.first_user:
            return []
        sentences = self.prompt.sentences(turns[number - 1].body[-_LONGEST:])
        return [part for part in sentences if self.prompt.text(part).strip()][-1:]

    def _query(self, parts: Parts, probed: _Probed, attention: float) -> Query:
        text = " ".join(map(self.prompt.text, parts))
        return Query(parts, text, self.match(text), probed.vectors(parts), attention)


class _Probed:
    """Some ranges of a prompt, read as a short prompt of their own."""

    def __init__(self, prompt: Prompt, ranges: Parts, probe: Callable[[Sequence[int]], Probe]) -> None:
        turns = prompt.turns
        self.ranges = turns.merged(ranges)
        self._places: dict[int, int] = {}
        stop = self.ranges[0].start
        ids = [prompt.ids[at] for at in turns.at(stop).header if at < stop]
        for tokens in self.ranges:
            ids += turns.bridge(stop, tokens.start)
            self._places.update(zip(tokens, range(len(ids), len(ids) + len(tokens)), strict=True))
            ids += prompt.ids[tokens.start : tokens.stop]
            stop = tokens.stop
        attention, self._queries = probe(ids)
        self._attention = [0.0, *attention.tolist()[1:]]  # It rests on the first token, whatever that says.

    def attention(self, tokens: range) -> float:
        return sum(self._attention[self._places[at]] for at in tokens)

    def vectors(self, parts: Parts) -> Tensor | None:
        if self._queries is None:
            return None
        return self._queries[:, [self._places[at] for part in parts for at in part]]

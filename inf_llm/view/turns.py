"""The turns of a conversation, told from its ids alone, and how to skip parts of it and leave it well formed."""

from __future__ import annotations

import functools
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

_LONGEST_HEADER = 24  # Tokens. One may name a tool and a channel.


@dataclass(frozen=True)
class Markup:
    """What a chat template writes around messages. With no `openers`, every prompt is one plain text.

    A turn starts at one of the `openers` and ends with `closers`. Other `markers` pair up within a turn, as
    <think> and </think> do, and of those the `calls` announce a call of a tool. `spaces` are only white space.
    A system's or a developer's turn in the midst of a chat has one of the `instruction_headers`.
    """

    markers: frozenset[int] = frozenset()
    openers: frozenset[int] = frozenset()
    closers: frozenset[int] = frozenset()
    calls: frozenset[int] = frozenset()
    spaces: frozenset[int] = frozenset()
    user_header: tuple[int, ...] = ()
    instruction_headers: tuple[tuple[int, ...], ...] = ()
    has_system_turn: bool = False
    separator: tuple[int, ...] = ()  # Stands where text was left out.
    opening: tuple[int, ...] = ()  # What comes before the first words of a user who speaks first.
    line_ends: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Turn:
    """`body` lies between the template's `header` and `footer`. `pairs` are the places of the markers in it."""

    header: range
    body: range
    footer: range
    pairs: Sequence[int]

    def open_pair(self, at: int) -> Sequence[int]:
        """The places of the markers that enclose the gap before token `at`; the second may be yet to come."""
        before = bisect_left(self.pairs, at)
        return self.pairs[before - 1 : before + 1] if before % 2 else ()


class Turns:
    """Turns are parsed when they are asked for, so a long history costs one scan."""

    def __init__(self, ids: Sequence[int], markup: Markup) -> None:
        self.ids = ids
        self.markup = markup
        tokens = np.asarray(ids)
        places = np.flatnonzero(np.isin(tokens, list(markup.markers)))
        self._marker_places: list[int] = places.tolist()
        openers: list[int] = places[np.isin(tokens[places], list(markup.openers))].tolist()
        self._starts = sorted({0, *openers})
        self._parsed: dict[int, Turn] = {}
        self._bridges: dict[tuple[int, int], list[int]] = {}

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, number: int) -> Turn:
        if number not in self._parsed:
            stop = self._starts[number + 1] if number + 1 < len(self) else len(self.ids)
            self._parsed[number] = self._parse(self._starts[number], stop)
        return self._parsed[number]

    def number_at(self, token: int) -> int:
        return bisect_right(self._starts, token) - 1

    def at(self, token: int) -> Turn:
        return self[self.number_at(token)]

    @functools.cached_property
    def first_user(self) -> int | None:
        return next((number for number in range(len(self)) if self._is_headed_as_user(number)), None)

    def user_before(self, number: int) -> int | None:
        """The latest turn before this one in which the user speaks, and no tool."""
        return next((earlier for earlier in reversed(range(number)) if self._is_user(earlier)), None)

    def instructions(self) -> list[range]:
        """The system's and the developer's turns."""
        spaces = self.markup.spaces
        headers = [[token for token in header if token not in spaces] for header in self.markup.instruction_headers]
        own = (self[number] for number in range(len(self) if headers else 0) if self._header(number) in headers)
        return [range(turn.header.start, turn.footer.stop) for turn in own]

    def within_bodies(self, tokens: range) -> range:
        """Less any header or footer at either end. It may become empty."""
        if not tokens:
            return tokens
        first = self.number_at(tokens.start)
        last = self.number_at(tokens.stop - 1)
        if tokens.start >= self[first].body.stop and first < last:
            first += 1
        if tokens.stop <= self[last].body.start and first < last:
            last -= 1
        start = min(max(tokens.start, self[first].body.start), tokens.stop)
        return range(start, max(min(tokens.stop, self[last].body.stop), start))

    def texts_in(self, tokens: range) -> list[range]:
        """Its parts that lie within one message, with no marker in them."""
        parts = []
        for number in range(self.number_at(tokens.start), self.number_at(tokens.stop - 1) + 1):
            body = self[number].body
            start = max(body.start, tokens.start)
            stop = min(body.stop, tokens.stop)
            edges = [start - 1, *self._markers_in(start, stop), stop]
            parts += [range(before + 1, after) for before, after in pairwise(edges)]
        return [part for part in parts if part]

    def merged(self, ranges: Iterable[range]) -> list[range]:
        """In order. Those that overlap become one, and so do those whose gap is no longer than its bridge."""
        merged: list[range] = []
        for tokens in sorted(filter(None, ranges), key=lambda tokens: tokens.start):
            if merged and self._adjoin(merged[-1].stop, tokens.start):
                merged[-1] = range(merged[-1].start, max(merged[-1].stop, tokens.stop))
            else:
                merged.append(tokens)
        return merged

    def size(self, ranges: Sequence[range]) -> int:
        """The length of `joined`."""
        bridges = (self.bridge(earlier.stop, later.start) for earlier, later in pairwise([range(0), *ranges]))
        return sum(map(len, ranges)) + sum(map(len, bridges))

    def joined(self, ranges: Sequence[range]) -> list[int]:
        """The ids of these ranges, which are in order. Each is still said by whoever said it."""
        ids = list[int]()
        stop = 0
        for tokens in ranges:
            ids += self.bridge(stop, tokens.start)
            ids += self.ids[tokens.start : tokens.stop]
            stop = tokens.stop
        return ids

    def bridge(self, stop: int, start: int) -> list[int]:
        """What stands for ids[stop:start]: it closes what is open at `stop`, and opens what is open at `start`."""
        if (stop, start) not in self._bridges:
            self._bridges[stop, start] = self._bridge(stop, start) if stop < start else []
        return self._bridges[stop, start]

    def _bridge(self, stop: int, start: int) -> list[int]:
        left = self.number_at(max(stop - 1, 0))
        entered = self.number_at(start)
        old, new = self[left], self[entered]
        closing = old.open_pair(stop)
        opening = new.open_pair(start)
        if closing == opening:
            closing = opening = ()
        before = [self.ids[at] for at in closing[1:]]
        after = [self.ids[at] for at in opening[:1]]
        is_between_bodies = old.body.start <= stop <= old.body.stop and new.body.start <= start <= new.body.stop
        if left == entered or (is_between_bodies and self._speaker(left) == self._speaker(entered)):
            return [*before, *self._separator_at(stop), *after]
        rest_of_old = [at for at in (*old.header, *old.footer) if at >= stop]
        start_of_new = [at for at in (*new.header, *new.footer) if at < start]
        return [*before, *(self.ids[at] for at in (*rest_of_old, *start_of_new)), *after]

    def _separator_at(self, stop: int) -> Sequence[int]:
        """Less what the text there already has of it."""
        separator = self.markup.separator
        has = next(
            n for n in range(len(separator), -1, -1) if tuple(self.ids[max(stop - n, 0) : stop]) == separator[:n]
        )
        return separator[has:]

    def _adjoin(self, stop: int, start: int) -> bool:
        return start <= stop or start - stop <= len(self.bridge(stop, start))

    def _markers_in(self, start: int, stop: int) -> list[int]:
        return self._marker_places[bisect_left(self._marker_places, start) : bisect_left(self._marker_places, stop)]

    def _parse(self, start: int, stop: int) -> Turn:
        first = self._header_end(start, stop)
        last = stop
        at = stop
        while at > first and (self.ids[at - 1] in self.markup.closers or self.ids[at - 1] in self.markup.spaces):
            at -= 1
            if self.ids[at] in self.markup.closers:
                last = at
        # In plain text, markers part documents and enclose nothing.
        pairs = self._markers_in(first, last) if first > start else ()
        return Turn(range(start, first), range(first, last), range(last, stop), pairs)

    def _header_end(self, start: int, stop: int) -> int:
        """Every header ends as the user's does: with its opener, with another marker, or with white space."""
        markup = self.markup
        if start == stop or self.ids[start] not in markup.openers:
            return start
        if markup.spaces.issuperset(markup.user_header[1:]):
            has_space = start + 1 < stop and self.ids[start + 1] in markup.spaces
            return start + 2 if has_space else start + 1
        last = markup.user_header[-1]
        endings = markup.spaces if last in markup.spaces else {last}
        places = range(start, min(start + _LONGEST_HEADER, stop))
        end = next((at for at in places if self.ids[at] in endings), start) + 1
        # A blank line may be two tokens.
        is_doubled = markup.user_header[-2:] == (last, last) and end < stop and self.ids[end] == last
        return end + 1 if is_doubled else end

    def _header(self, number: int) -> list[int]:
        """White space at its end may have merged with the message's own."""
        return [self.ids[at] for at in self[number].header if self.ids[at] not in self.markup.spaces]

    def _speaker(self, number: int) -> tuple[list[int], bool]:
        return self._header(number), self._is_user(number)

    def _is_headed_as_user(self, number: int) -> bool:
        expected = [token for token in self.markup.user_header if token not in self.markup.spaces]
        return bool(expected) and self._header(number) == expected

    def _is_user(self, number: int) -> bool:
        """Some templates give a tool's result the user's header. It then starts with a marker, or follows a call."""
        turn = self[number]
        if not self._is_headed_as_user(number) or turn.body.start in turn.pairs[:1]:
            return False
        before = next((n for n in reversed(range(number)) if not self._is_headed_as_user(n)), None)
        if before is None or before < (self.first_user or 0):  # A system prompt may show how to call.
            return True
        return not any(self.ids[at] in self.markup.calls for at in self[before].pairs)

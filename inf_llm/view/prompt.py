"""A row's ids as a text that can be cut at good places."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

from ..search.sentences import LINE_END, SENTENCE_END, edge_after, edge_before
from .turns import Markup, Turns

Spell = Callable[[Sequence[int], int, int], str]  # The text that ids[start:stop] add to those before.

_REACH = 80  # Tokens that are spelled in search of an edge.


class Prompt:
    """All places here count tokens."""

    def __init__(self, ids: Sequence[int], markup: Markup, spell: Spell) -> None:
        self.ids = ids
        self.turns = Turns(ids, markup)
        self._spell = spell
        self._pieces: dict[int, str] = {}

    def text(self, tokens: range) -> str:
        return self._spell(self.ids, tokens.start, tokens.stop)

    def widened(self, tokens: range) -> range:
        """To whole sentences, within the messages in which it starts and ends."""
        tokens = self.turns.within_bodies(tokens)
        if not tokens:
            return tokens
        start = self._edge_before(tokens.start, self.turns.at(tokens.start).body.start)
        stop = self._edge_after(tokens.stop, self.turns.at(tokens.stop - 1).body.stop)
        return range(start, stop)

    def head(self, tokens: range, size: int) -> range:
        """Its first sentences, in at most `size` tokens."""
        if len(tokens) <= size:
            return tokens
        stop = self._edge_before(tokens.start + size, tokens.start + size // 2, is_edge=False)
        return range(tokens.start, self.turns.within_bodies(range(tokens.start, stop)).stop)

    def tail(self, tokens: range, size: int) -> range:
        """Its last sentences, in at most `size` tokens."""
        if len(tokens) <= size:
            return tokens
        start = self._edge_after(tokens.stop - size, tokens.stop - (size + 1) // 2, is_edge=False)
        start = self.turns.within_bodies(range(start, tokens.stop)).start
        if size:  # At least its last token.
            start = min(start, tokens.stop - 1)
        return range(start, tokens.stop)

    def sentences(self, tokens: range) -> list[range]:
        """Cut at the end of each line too. What the template wrote is left out."""
        found = []
        for part in self.turns.texts_in(tokens):
            text, offsets = self._spelled(part)
            ends = (end.end() for pattern in (SENTENCE_END, LINE_END) for end in pattern.finditer(text))
            edges = {part.start + bisect_right(offsets, end) - 1 for end in ends}
            found += [range(*pair) for pair in pairwise(sorted({part.start, part.stop, *edges}))]
        return found

    def _edge_before(self, at: int, low: int, is_edge: bool = True) -> int:
        """No lower than `low`, which is a good place itself if it `is_edge`."""
        first = max(at - _REACH, low)
        text, offsets = self._spelled(range(first, min(at + 1, len(self.ids))))
        place = edge_before(text, offsets[at - first], 0, is_edge and first == low)
        return min(first + bisect_right(offsets, place) - 1, at)

    def _edge_after(self, at: int, high: int, is_edge: bool = True) -> int:
        first = max(at - 2, 0)
        last = min(at + _REACH, high)
        text, offsets = self._spelled(range(first, last))
        place = edge_after(text, offsets[at - first], len(text), is_edge and last == high)
        # The space after a full stop is the start of the next word's token.
        return max(first + bisect_left(offsets, len(text[:place].rstrip(" "))), at)

    def _spelled(self, tokens: range) -> tuple[str, list[int]]:
        """Their text, and the character at which each starts and the last ends."""
        for at in tokens:
            if at not in self._pieces:
                self._pieces[at] = self._spell(self.ids, at, at + 1)
        pieces = [self._pieces[at] for at in tokens]
        return "".join(pieces), list(accumulate(map(len, pieces), initial=0))

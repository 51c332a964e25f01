"""What the end of a prompt asks. Instructions may follow the question, and the text's last lines precede it."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from ..search.passages import SENTENCE_END
from ..search.words import Words
from .transcript import Finder

_REACH = 384  # Tokens before a prompt's end in which its question is looked for.
_LAST, _LEAD, _LONGEST = 32, 48, 96  # Tokens.
_QUESTION_END = re.compile(r"[?？؟]\W*$")
_ASKED, _STATED = re.compile(r"\w[?？؟](?![\w.])"), re.compile(r"\w([.!](?!\w)|[。！])")
_BASE_MERIT, _ASKING, _HALF_LIFE = 0.15, 2.0, 256
_MOST, _WORTH_ASKING = 3, 0.5


class Question(NamedTuple):
    tokens: range
    weight: float = 1.0


def ends_in_open_code(finder: Finder, ids: Sequence[int], end: int) -> bool:
    """Most of its last lines are indented, none asks anything, and no sentence ends from the last indented one on."""
    text = finder.spell(ids, max(end - _REACH, 0), end)
    lines = [line for line in text.splitlines()[1:] if line.strip()]
    indented = [i for i, line in enumerate(lines) if line[0] in " \t"]
    if 2 * len(indented) <= len(lines) or _ASKED.search(text):
        return False
    return not any(map(_STATED.search, lines[indented[-1] :]))


class Ending:
    """A row's last tokens, from `start` at the earliest, cut into sentences."""

    def __init__(self, finder: Finder, ids: Sequence[int], start: int, end: int) -> None:
        self._first = first = max(start, end - _REACH)
        self._pieces = [finder.spell(ids, at, at + 1) for at in range(first, end)]
        ends, text = list(accumulate(map(len, self._pieces))), "".join(self._pieces)
        stops = (found.start() + len(found[0].rstrip(" ")) for found in SENTENCE_END.finditer(text))
        edges = {first, end, *(first + bisect_left(ends, stop) + 1 for stop in stops)}
        edges |= {edge for at in range(first, end) if ids[at] in finder.special_ids for edge in (at, at + 1)}
        self.sentences = [range(*pair) for pair in pairwise(sorted(edges))]
        self.last_tokens = range(max(end - _LAST, first), end)

    def text(self, tokens: range) -> str:
        return "".join(self._pieces[tokens.start - self._first : tokens.stop - self._first])

    def sentence_start(self, token: int) -> int:
        start = next((sentence.start for sentence in self.sentences if token in sentence), token)
        return token if start == self._first else start

    def questions(self, words: Words) -> list[Question]:
        """The likeliest first. It has a question mark, comes late, and has words that meet in one place."""
        rated = []
        for tokens in dict.fromkeys([*map(self._with_lead, self.sentences), self.last_tokens]):
            text, age = self.text(tokens), self.last_tokens.stop - tokens.stop
            merit = (_BASE_MERIT + words.match(text)[1]) * 0.5 ** (age / _HALF_LIFE)
            rated.append(Question(tokens, merit * (_ASKING if _QUESTION_END.search(text) else 1)))
        rated.sort(key=lambda question: -question.weight)
        best = rated[0].weight
        return [Question(tokens, merit / best) for tokens, merit in rated[:_MOST] if merit >= _WORTH_ASKING * best]

    def _with_lead(self, sentence: range) -> range:
        """A short sentence may lean on those before it in its line."""
        start = max(sentence.start, sentence.stop - _LONGEST)
        for earlier in reversed(self.sentences):
            if earlier.stop == start and sentence.stop - earlier.start <= _LEAD and "\n" not in self.text(earlier):
                start = earlier.start
        return range(start, sentence.stop)

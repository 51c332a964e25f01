"""The definitions in a user's files of code."""

from __future__ import annotations

import functools
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from heapq import nlargest
from itertools import islice
from operator import itemgetter

import regex

from ...search.outline import Definition, innermost, is_code, outline_of, summary_of
from ...search.words import Scores

_WORD = regex.compile(r"[\w$]+(?:(?:\.|::)[\w$]+)*")
# No plain word has such a look: a seam or a capital within it, brackets after it, or a capital amid a sentence.
_LOOKS_LIKE_A_NAME = regex.compile(r"\w*(?:[_$]|\w\p{Lu}|\w(?:\.|::)\w|\w\(\))|(?<=`)\w|(?<=\w )\p{Lu}\w")
_MOST_OF_ONE_NAME = 3
_MOST_SUMMARIES = 1200  # Those of about 600 KB of code, which take a ranker a few seconds.
_MOST_DESCRIBED = 6


class Code:
    """File number i has the name `names[i]`, and is `text[breaks[i] : breaks[i + 1]]`."""

    def __init__(self, text: str, breaks: Sequence[int], names: Sequence[str]) -> None:
        self._text = text
        self._breaks = breaks
        self._names = names
        self._outline = functools.cache(self._outline_of)

    def within(self, start: int) -> str | None:
        """The class or function that holds this character, as in `Server.start`."""
        file = bisect_right(self._breaks, start) - 1
        at = start - self._breaks[file]
        definition = innermost(self._outline(file), range(at, at + 1))
        return definition.path if definition else None

    def named_in(self, question: str, files: Sequence[int]) -> list[range]:
        """The definitions of the names that it has, shortest first."""
        words = (word for word in _WORD.finditer(question) if _LOOKS_LIKE_A_NAME.match(question, word.start()))
        found: list[range] = []
        for name in dict.fromkeys(word[0].replace("::", ".") for word in words):
            # Stubs and overloads are short, and say less.
            found += sorted(self._definitions(name, files), key=len)[-_MOST_OF_ONE_NAME:]
        return sorted(found, key=len)

    def described(self, similarities: Callable[[list[str]], Scores], files: Sequence[int]) -> dict[range, float]:
        """The definitions whose summaries are the most similar. Of very many, those of the first `files` count."""
        summaries = dict(islice(self._summaries(files), _MOST_SUMMARIES))
        if not summaries:
            return {}
        near = zip(summaries, similarities(list(summaries.values())), strict=True)
        return dict(nlargest(_MOST_DESCRIBED, near, key=itemgetter(1)))

    def _summaries(self, files: Sequence[int]) -> Iterator[tuple[range, str]]:
        for file in files:
            start, stop = self._breaks[file : file + 2]
            if outline := self._outline(file):
                text = self._text[start:stop]
                yield from ((range(start + each.start, start + each.stop), summary_of(each, text)) for each in outline)

    def _definitions(self, name: str, files: Sequence[int]) -> Iterator[range]:
        """What stands before a name's last part may be a module or a variable, which no outline has."""
        last = name.rpartition(".")[2]
        having = (file for file in files if is_code(self._names[file]) and self._has(file, last))
        named = [(file, each) for file in having for each in self._outline(file) if each.name == last]
        in_full = [(file, each) for file, each in named if f".{each.path}".endswith(f".{name}")]
        for file, definition in in_full or named:
            yield range(self._breaks[file] + definition.start, self._breaks[file] + definition.stop)

    def _has(self, file: int, word: str) -> bool:
        return self._text.find(word, self._breaks[file], self._breaks[file + 1]) >= 0

    def _outline_of(self, file: int) -> list[Definition]:
        return outline_of(self._names[file], self._text[self._breaks[file] : self._breaks[file + 1]])

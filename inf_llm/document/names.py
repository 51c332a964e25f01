"""Matches a query against the names of files, which their texts seldom hold."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from pathlib import PurePath

import numpy as np

from ..search.index import TextIndex
from ..search.terms import terms_of
from ..search.words import Match, Scores

_PATH = re.compile(r"[\w.@+~/\\-]*\w")
_FIRST_BLOCKS = 8  # A file says what it is about at its start, so a name's weight falls by a quarter over these.


class Names:
    """One for each of the joined texts of an index. `short` are the names less the folder that they all share."""

    def __init__(self, index: TextIndex, names: Sequence[str]) -> None:
        paths = [PurePath(name).parts for name in names]
        levels = zip(*(path[:-1] for path in paths), strict=False)
        shared = len(list(takewhile(lambda folders: len(set(folders)) == 1, levels)))
        self.short = ["/".join(path[shared:]) for path in paths]
        self._paths = [f"/{'/'.join(path)}".casefold() for path in paths]
        self._terms = [set(terms_of(name)) for name in self.short]
        self._counts = Counter(term for terms in self._terms for term in terms)
        self._firsts = np.searchsorted(index.edges, index.breaks)
        self._rarest = index.words.rarity(0)

    def added_to(self, match: Match, query: str) -> Match:
        """A word of a name counts as in BM25, and a whole name as much as the best block does."""
        terms = set(terms_of(query))
        named = self._named_in(query)
        scores = match.scores.copy()
        for number, own in enumerate(self._terms):
            bonus = sum(math.log(len(self._paths) / self._counts[term]) for term in own & terms)
            if number in named:
                bonus += match.scores.max() + self._rarest
            if bonus:
                blocks = scores[self._blocks_of(number)]
                blocks += bonus * (1 - np.arange(len(blocks)).clip(max=_FIRST_BLOCKS) / (4 * _FIRST_BLOCKS))
        return Match(scores, 1.0 if named else match.clarity)

    def put_first(self, scores: Scores, query: str) -> None:
        """A file that is named in full comes before any that only mention it, whatever the heads say."""
        best = scores.max()
        for number in self._named_in(query):
            blocks = scores[self._blocks_of(number)]
            blocks += best - blocks.max() + 1

    def _named_in(self, query: str) -> set[int]:
        names = tuple("/" + word.replace("\\", "/") for word in _PATH.findall(query.casefold()) if "." in word)
        return {number for number, path in enumerate(self._paths) if path.endswith(names) and len(self._paths) > 1}

    def _blocks_of(self, number: int) -> slice:
        return slice(self._firsts[number], self._firsts[number + 1])

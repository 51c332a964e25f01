"""Matches a query against the names of files, which their texts seldom hold."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from pathlib import PurePath

import numpy as np

from ...search.index import TextIndex
from ...search.terms import terms_of
from ...search.words import Match

_PATH = re.compile(r"[\w.@+~/\\-]*\w")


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
        self._blocks = np.diff(np.searchsorted(index.edges, index.breaks))

    def has(self, term: int) -> bool:
        return term in self._counts

    def added_to(self, match: Match, query: str) -> Match:
        """A word of a name counts for all of its file, the more the fewer names have it."""
        terms = set(terms_of(query))
        bonuses = [sum(math.log(len(self._paths) / self._counts[term]) for term in own & terms) for own in self._terms]
        added = np.repeat(np.array(bonuses, np.float32), self._blocks)
        best = match.scores.max()
        return Match(match.scores + added, min(match.clarity * (match.scores + added).max() / best, 1) if best else 0)

    def named_in(self, query: str) -> list[int]:
        """The files whose name or path it has in full."""
        query = query.casefold().replace("\\", "/")
        words = tuple("/" + word.lstrip("./") for word in _PATH.findall(query) if "." in word or "/" in word)
        return [number for number, path in enumerate(self._paths) if path.endswith(words) or _is_spelled(path, query)]


def _is_spelled(path: str, query: str) -> bool:
    """A name with a space in it is no one word."""
    name = path.rpartition("/")[2]
    return " " in name and "." in name and name in query

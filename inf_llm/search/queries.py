"""From what may be asked to the queries that are searched for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .words import Match

_MOST = 4  # Queries. A view at a small budget has room for about as many passages.


@dataclass(frozen=True)
class Wording:
    """A sentence that may be the request. Where that is in doubt, the likeliest has an `attention` of 1.

    If it stands in the text that is searched, `parts` are its ranges there.
    """

    text: str
    parts: Sequence[range] = ()
    attention: float = 1.0

    def after(self, earlier: Sequence[Wording]) -> Wording:
        """As a follow-up, which leans on what was last said."""
        together = (*earlier, self)
        parts = [part for wording in together for part in wording.parts]
        return Wording(" ".join(wording.text for wording in together), parts, self.attention)


@dataclass(frozen=True)
class Query:
    wording: Wording
    match: Match

    @property
    def weight(self) -> float:
        """Clarity tells a request from the instructions around it, which get attention too."""
        return float(self.match.clarity * self.wording.attention**0.5)


Matcher = Callable[[Wording], Match]


def queries_for(wordings: Sequence[Wording], earlier: Sequence[Wording], match: Matcher) -> list[Query]:
    """The likeliest first. Each wording is tried alone and, if something was said `earlier`, as a follow-up."""
    tried = [each for wording in wordings for each in ([wording, wording.after(earlier)] if earlier else [wording])]
    queries = [Query(wording, match(wording)) for wording in tried]
    return sorted(queries, key=lambda query: (-query.weight, -query.wording.attention))[:_MOST]

"""The passages of a text that bear on a question: a row's search, with the names of files and their order."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from ...search.index import TextIndex
from ...search.meaning import by_meaning
from ...search.passages import Measure, choose_passages, trimmed
from ...search.queries import Wording, queries_for
from ...search.ranking import Ranking
from ...search.reading import Reader
from ...search.selection import Source
from ...search.tables import Headers
from ...search.terms import terms_of
from ...search.words import CLEAR, Mask, Match, Scores
from .code import Code
from .intent import is_about_order, leans_on_the_last_turn, names_in
from .names import Names
from .ranker import Ranker

_WORD = re.compile(r"\S")
_PAGE = 3000  # Characters.
_HEAD = 400  # Characters.
_TIE_BREAK = 1e-3
_STRONG = 0.5  # Of the best block's score.


@dataclass(frozen=True)
class Found:
    """`passages` are in the text's order, and hold this `share` of the text that was searched.

    `clarity` is how well the question's words meet in the text, from 0 to 1. It `is_telling` if an answer could have
    been found only by them. The question may have `unknown_names`, which the text never has.
    """

    passages: tuple[Source, ...]
    share: float
    clarity: float
    is_telling: bool
    unknown_names: Sequence[str]


class Finder:
    """Words find passages, and so do heads if it has a `reader`. A `ranker` puts the best matches in order."""

    def __init__(
        self,
        index: TextIndex,
        reader: Reader | None = None,
        user_search: str | None = None,
        ranker: Ranker | None = None,
    ) -> None:
        self.index = index
        self.names: Names | None = None
        self._code: Code | None = None
        self._ranker = ranker
        self.gaps: Sequence[int] = ()  # For each file, how many things of it could not be read.
        self._reader = reader
        self._user_search = user_search

    def name_files(self, names: Sequence[str], gaps: Sequence[int]) -> None:
        """One for each of the index's joined texts."""
        self.names = Names(self.index, names)
        self._code = Code(self.index.text, self.index.breaks, names)
        self.gaps = gaps

    def scope(self, question: str) -> list[range]:
        """The files that it names, or else all."""
        breaks = self.index.breaks
        return [range(breaks[number], breaks[number + 1]) for number in self._files_for(question)]

    def share_read(self, question: str) -> float:
        gaps = sum(self.gaps[number] for number in self._files_for(question)) if self.gaps else 0
        return share_read(sum(map(len, self.scope(question))), gaps)

    def find(self, question: str, size: int, earlier: Sequence[str] = (), measure: Measure | None = None) -> Found:
        """The question may follow what was said `earlier`. `size` and `measure` are as in `choose_passages`."""
        text = self.index.text
        scope = self.scope(question)
        unknown = [name for name in names_in(question) if not all(map(self._has, terms_of(name)))]
        if sum(measure(text[file.start : file.stop]) if measure else len(file) for file in scope) <= size:
            whole = (part for file in scope for part in trimmed(text, Source(file.start, file.stop, 1.0)))
            return Found(tuple(whole), self.share_read(question), self._share_known(question), False, unknown)
        hidden = self._outside(scope)
        asked = Wording(question)
        queries = queries_for([asked], list(map(Wording, earlier)), partial(self._match, hidden))
        scores = Ranking(self.index, queries, hidden, self._reader, self._user_search).scores(self.index.samples)
        clarity = next(query.match.clarity for query in queries if query.wording is asked)
        is_follow_up = leans_on_the_last_turn(question) and queries[0].match.clarity > clarity
        definitions = self._code.named_in(question, self._files_for(question)) if self._code else []
        self._favour(definitions, scores)
        if self._ranker and not self._user_search:
            meant = queries[0].wording.text if is_follow_up else question
            scores = self._by_meaning(self._ranker, meant, scores, clarity, is_named=bool(definitions))
        if is_about_order(question):
            self._add_the_ends(scores)
        heads = [definition[:_HEAD] for definition in definitions]  # Of one that is too long to be shown whole.
        if definitions:  # They stand out, so little else is worth the model's time.
            size = min(size, sum(map(len, definitions)) + size // 2)
        passages = choose_passages(self.index, scores, size, measure, [*heads, *definitions])
        is_about_a_cell = clarity < CLEAR and self._names_a_cell(question, passages)
        is_about_a_place = hidden.any() or is_about_order(question) or is_about_a_cell
        is_telling = not (is_about_a_place or self._user_search or is_follow_up)
        share = _share_of(passages, scope, text) * self.share_read(question)
        return Found(passages, share, clarity, is_telling, unknown)

    def heading(self, passage: Source) -> str:
        """Its file, and the class or function in which it starts."""
        if not (self.names and self._code):
            return ""
        name = self.names.short[bisect_right(self.index.breaks, passage.start) - 1]
        within = self._code.within(passage.start)
        return f"[{name}, in {within}]\n" if within else f"[{name}]\n"

    def _favour(self, definitions: Sequence[range], scores: Scores) -> None:
        """A definition's lines seldom repeat its name, but are all about it."""
        for definition in definitions:
            first, stop = np.searchsorted(self.index.edges, [definition.start, definition.stop])
            scores[first:stop] += _STRONG

    def _similarities(self, ranker: Ranker, question: str, parts: Sequence[range]) -> Scores:
        middles = (Source(part[len(part) // 2], part.stop, 0) if part else Source(0, 0, 0) for part in parts)
        texts = [self.index.text[part.start : part.stop] for part in parts]
        return ranker.similarities(question, [self.heading(at) + text for at, text in zip(middles, texts, strict=True)])

    def _by_meaning(self, ranker: Ranker, question: str, scores: Scores, clarity: float, is_named: bool) -> Scores:
        """Unless a definition `is_named`, one may be described in words that it does not have."""
        described = {}
        if self._code and not is_named:
            described = self._code.described(partial(ranker.similarities, question), self._best_files(scores))
        heads = {definition[:_HEAD]: similarity for definition, similarity in described.items()}
        return by_meaning(self.index, scores, clarity, partial(self._similarities, ranker, question), heads)

    def _best_files(self, scores: Scores) -> list[int]:
        """The best first, and none that is hidden."""
        edges = np.searchsorted(self.index.edges, self.index.breaks)
        best = [scores[first:stop].max(initial=-1) for first, stop in pairwise(edges)]
        return sorted((file for file, score in enumerate(best) if score >= 0), key=lambda file: -best[file])

    def _files_for(self, question: str) -> Sequence[int]:
        return (self.names.named_in(question) if self.names else []) or range(len(self.index.breaks) - 1)

    def _has(self, term: int) -> bool:
        return self.index.words.has(term) or bool(self.names and self.names.has(term))

    def _names_a_cell(self, question: str, passages: Sequence[Source]) -> bool:
        """By a word of a table's header and another of its rows. Those stand far apart, so clarity misses the match."""
        text, breaks = self.index.text, self.index.breaks
        headers = Headers(text)
        asked = set(terms_of(question))
        for passage in passages:
            file = bisect_right(breaks, passage.start)
            if header := headers.of(range(passage.start, passage.end), range(breaks[file - 1], breaks[file])):
                columns = asked.intersection(terms_of(text[header.start : header.stop]))
                if columns and (asked - columns).intersection(terms_of(text[passage.start : passage.end])):
                    return True
        return False

    def _share_known(self, question: str) -> float:
        """Stands in for clarity in a short text, which cannot tell rare words from common ones. Long ones are rarer."""
        words = re.findall(r"\w+", question)
        known = [word for word in words if all(map(self._has, terms_of(word)))]
        return (sum(map(len, known)) / max(sum(map(len, words)), 1)) ** 2

    def _outside(self, scope: Sequence[range]) -> Mask:
        hidden = np.ones(self.index.num_blocks, bool)
        edges = np.searchsorted(self.index.edges, [(file.start, file.stop) for file in scope])
        for first, stop in edges:
            hidden[first:stop] = False
        return hidden

    def _match(self, hidden: Mask, wording: Wording) -> Match:
        match = self.index.words.match(wording.text, hidden)
        return self.names.added_to(match, wording.text) if self.names else match

    def _add_the_ends(self, scores: Scores) -> None:
        """Of the best file, and of its strong matches. Which end is the newest, the model must tell."""
        edges, breaks = self.index.edges, self.index.breaks
        file = bisect_right(breaks, edges[int(scores.argmax())])
        own = scores[slice(*np.searchsorted(edges, breaks[file - 1 : file + 1]))]
        strong = np.flatnonzero(own >= _STRONG * own.max())
        best = own.argmax()
        own[[0, min(1, len(own) - 1), strong[0], strong[-1], max(len(own) - 2, 0), -1]] = scores.max() + _TIE_BREAK
        own[best] = scores.max() + _TIE_BREAK


def share_read(characters: int, gaps: int) -> float:
    """No one knows how much a scan or a locked folder holds, so each counts as a page."""
    return characters / max(characters + _PAGE * gaps, 1)


def in_reading_order(passages: Sequence[Source]) -> list[Source]:
    """The strong ones come last, next to the question. Each kind keeps the text's order, so a correction follows."""
    best = max((passage.score for passage in passages), default=0)
    return sorted(passages, key=lambda passage: (passage.score > _STRONG * best, passage.start))


def quote(text: str, passages: Sequence[Source], heading: Callable[[Source], str] = lambda _: "") -> str:
    return "\n\n".join(heading(each) + text[each.start : each.end] for each in in_reading_order(passages))


def _share_of(passages: Sequence[Source], scope: Sequence[range], text: str) -> float:
    """Passages that leave out nothing but white space hold all of it."""
    seen = sum(passage.end - passage.start for passage in passages)
    total = sum(map(len, scope))
    if 2 * seen < total:
        return seen / total
    words = sum(len(_WORD.findall(text, passage.start, passage.end)) for passage in passages)
    return 1.0 if words == sum(len(_WORD.findall(text, file.start, file.stop)) for file in scope) else seen / total

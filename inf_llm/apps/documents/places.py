"""Where in a user's files a passage lies."""

from __future__ import annotations

import functools
import math
import operator
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from ...search.selection import Source
from ...search.sentences import sentences_in
from ...search.terms import terms_of
from ...sources.citations import Citation
from ...storage.json_files import Json
from ..readers.extract import Section
from ..readers.text_files import TextFile
from .answers import Answer, CitedLine
from .code import Code
from .finding import share_read

Place = Json  # As `inf-llm ask --json` prints it.

_WHERE = ("page", "slide", "sheet", "row", "message", "cell", "part")
_LINE_END = re.compile(r"\r\n?|\n")
_BEST_SHOWN = 4
_LONGEST_LINE = 400  # Characters that are shown.


@dataclass(frozen=True, eq=False)
class Entry:
    """A `TextFile`, less its text."""

    name: str
    length: int
    path: str | None = None
    stamp: str | None = None
    sections: Sequence[Section] = ()
    gaps: Sequence[str] = ()

    @classmethod
    def of(cls, file: TextFile, more: int = 0) -> Entry:
        path = str(file.path) if file.path else None
        return cls(file.name, len(file.text) + more, path, file.stamp, file.sections, file.gaps)


@dataclass(frozen=True)
class Files:
    """`text` is that of the `entries`, end to end."""

    text: str
    entries: Sequence[Entry]

    def __post_init__(self) -> None:
        lengths = [entry.length for entry in self.entries]
        if any(type(length) is not int or length < 0 for length in lengths) or sum(lengths) != len(self.text):
            raise ValueError("its files do not add up to its text")

    @classmethod
    def restore(cls, text: str, stored: Sequence[Json]) -> Files:
        """Before version 5, a chat knew only the pages of a PDF, by the form feeds between them."""
        entries = []
        start = 0
        for fields in map(dict, stored):
            sections = [Section(operator.index(at), dict(where)) for at, where in fields.pop("sections", ())]
            if fields.pop("is_pdf", False):
                feeds = (feed.end() for feed in re.finditer("\f", text[start : start + fields["length"]]))
                sections = [Section(at, {"page": number}) for number, at in enumerate([0, *feeds], 1)]
            entries.append(Entry(**fields, sections=sections))
            start += fields["length"]
        return cls(text, entries)

    @classmethod
    def for_a_prompt(cls, files: Sequence[TextFile]) -> Files:
        """A blank line follows each."""
        entries = [Entry.of(file, more=2 * bool(file.text)) for file in files]
        return cls("".join(f"{file.text}\n\n" for file in files if file.text), entries)

    @property
    def unread(self) -> list[Json]:
        return [{"file": entry.name, "what": gap} for entry in self.entries for gap in entry.gaps]

    @property
    def share_read(self) -> float:
        return share_read(len(self.text), len(self.unread))

    def without(self, is_gone: Callable[[Entry], bool]) -> Files:
        kept, offset = [], 0
        for entry in self.entries:
            if not is_gone(entry):
                kept.append((entry, self.text[offset : offset + entry.length]))
            offset += entry.length
        return Files("".join(text for _, text in kept), [entry for entry, _ in kept])

    def __add__(self, other: Files) -> Files:
        return Files(self.text + other.text, [*self.entries, *other.entries])

    def citations(self, answer: Answer) -> list[Place]:
        """Best first, each with the numbers of the sentences that drew on it, and the words that they repeat."""
        return [
            place | {"sentences": list(line.sentences), "words": list(line.words)}
            for line in answer.citations
            for place in self._places(line)
        ]

    def places(self, sources: Sequence[Source | Citation]) -> list[Place]:
        """With `start` and `end` as characters of their own file. A passage that spans files is cited in each."""
        return [place for source in sources for place in self._places(source)]

    def _places(self, source: Source | Citation | CitedLine) -> Iterator[Place]:
        for number in range(bisect_right(self._offsets, source.start) - 1, bisect_left(self._offsets, source.end)):
            file = self.entries[number]
            offset = self._offsets[number]
            start = max(source.start, offset)
            end = min(source.end, offset + file.length)
            if text := self.text[start:end].rstrip():
                yield {
                    "file": file.name,
                    **self._where(file, offset, start),
                    **({"within": within} if (within := self._code.within(start)) else {}),
                    "start": start - offset,
                    "end": start - offset + len(text),
                    "score": source.score,
                    "text": text,
                }

    def _where(self, file: Entry, offset: int, start: int) -> Json:
        """A line counts from the start of its page, slide or the like."""
        number = bisect_right(file.sections, start - offset, key=lambda section: section.start)
        first, where = file.sections[number - 1] if number else (0, {})
        lines = sum(1 for _ in _LINE_END.finditer(self.text, offset + first, start))
        if "row" in where:
            row = int(where["row"]) + lines
            return {**where, "row": row, "line": row}
        return {**where, "line": lines + 1}

    @functools.cached_property
    def _code(self) -> Code:
        return Code(self.text, self._offsets, [entry.name for entry in self.entries])

    @functools.cached_property
    def _offsets(self) -> list[int]:
        return list(accumulate((entry.length for entry in self.entries), initial=0))


def describe_share(share: float) -> str:
    """How much of the text an answer saw. It is rounded down, so that 100% means all."""
    digits = max(-math.floor(math.log10(100 * share)), 0) if share else 0
    percent = math.floor(100 * share * 10**digits) / 10**digits
    return f"This answer saw {percent:.{digits}f}% of the text."


def describe(places: Sequence[Place]) -> str:
    """Best first. A line that an answer cites is followed by the sentences that it supports."""
    lines = []
    for place in sorted(places, key=lambda each: -each["score"]):
        where = ", ".join(f"{name} {place[name]}".removeprefix("part ") for name in _WHERE if name in place)
        page = f" ({where})" if where else ""
        text = "\n      ".join(_shortened(place["text"], place.get("words", ())).splitlines())
        more = len(_LINE_END.findall(place["text"]))
        span = f"{place['line']}-{place['line'] + more}" if more else place["line"]
        within = f" (in {place['within']})" if "within" in place else ""
        lines.append(f"  {place['file']}{page}:{span}{within}: {text}")
        if numbers := ", ".join(str(number + 1) for number in place.get("sentences", ())):
            words = f"; matching {', '.join(place['words'])}" if place["words"] else ""
            lines.append(f"    (for sentence {numbers}{words})")
    return "\n".join(lines)


def describe_best(files: Files, passages: Sequence[Source], question: str) -> str:
    """One sentence or line of each of the best few passages: that which shares most with the question."""
    asked = set(terms_of(question))
    shown = []
    for passage in sorted(passages, key=lambda each: -each.score)[:_BEST_SHOWN]:
        text = files.text[passage.start : passage.end]
        shared = {line: len(asked.intersection(terms_of(text[line.start : line.stop]))) for line in sentences_in(text)}
        line = max(shared, key=shared.__getitem__)
        shown.append(Source(passage.start + line.start, passage.start + line.stop, passage.score))
    return f"Best lines:\n{describe(files.places(shown))}"


def _shortened(text: str, words: Sequence[str]) -> str:
    """Around the first word that matches."""
    if len(text) <= _LONGEST_LINE:
        return text
    start = max(min(text.find(words[0]) - _LONGEST_LINE // 4 if words else 0, len(text) - _LONGEST_LINE), 0)
    stop = start + _LONGEST_LINE
    return "..." * bool(start) + text[start:stop] + "..." * (stop < len(text))

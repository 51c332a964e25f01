"""An answer, with what it takes to check it."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace

from ...search.selection import Source
from ...sources.attribution import Supported

NOT_FOUND = "I could not find the answer in the passages that the search gave."
_FEW_RANGES = 4  # That an answer cites, and one more for each `_LONG` characters of it.
_LONG = 1000
_GAP = 40  # Characters between two cited lines that make one range.


@dataclass(frozen=True)
class CitedLine:
    """`text[start:end]` is a run of sentences or lines that the answer's `sentences`, by their numbers, drew on.

    `words` are those of its words that they repeat.
    """

    start: int
    end: int
    score: float
    sentences: tuple[int, ...]
    words: tuple[str, ...]


@dataclass(frozen=True)
class Answer:
    """`sources` are the passages that the model was shown, and `citations` the few lines that it drew on: best first.

    `share_seen` is the part of the text, from 0 to 1, that the sources hold. It `is_cut` if it met the token limit.
    """

    text: str
    sources: tuple[Source, ...]
    share_seen: float = 0.0
    sentences: tuple[str, ...] = ()
    citations: tuple[CitedLine, ...] = ()
    is_found: bool = True
    is_cut: bool = False

    def supported_by(self, supported: Sequence[Supported], texts: Sequence[Source]) -> Answer:
        """`texts` are the places of those that the supports count in."""
        citations = cited_lines(supported, texts)[: _FEW_RANGES + len(self.text) // _LONG]

        def drawn(source: Source) -> float:
            return sum(line.score for line in citations if source.start <= line.start < source.end)

        return replace(
            self,
            sources=tuple(sorted(self.sources, key=lambda source: (-drawn(source), -source.score))),
            sentences=tuple(self.text[each.sentence.start : each.sentence.stop] for each in supported),
            citations=citations,
        )


def cited_lines(supported: Sequence[Supported], texts: Sequence[Source]) -> tuple[CitedLine, ...]:
    """Best first. A line's score is its share of all that the answer drew."""
    lines = [
        (support.text, CitedLine(support.start, support.end, support.score / len(supported), (number,), support.words))
        for number, (_, supports) in enumerate(supported)
        for support in supports
    ]
    ranges: list[tuple[int, CitedLine]] = []
    for text, line in sorted(lines, key=lambda each: (each[0], each[1].start)):
        if ranges and ranges[-1][0] == text and line.start <= ranges[-1][1].end + _GAP:
            line = _joined(ranges.pop()[1], line)
        ranges.append((text, line))
    placed = (
        replace(line, start=texts[text].start + line.start, end=texts[text].start + line.end) for text, line in ranges
    )
    return tuple(sorted(placed, key=lambda line: -line.score))


def _joined(earlier: CitedLine, later: CitedLine) -> CitedLine:
    sentences = tuple(sorted({*earlier.sentences, *later.sentences}))
    words = tuple(dict.fromkeys((*earlier.words, *later.words)))
    return CitedLine(earlier.start, max(earlier.end, later.end), earlier.score + later.score, sentences, words)


class AnswerStream:
    """Iterate over it for the answer's text, piece by piece. Its `answer` is whole once they have all come."""

    def __init__(self, begun: Answer, pieces: Generator[str, None, Answer]) -> None:
        self.answer = begun
        self._pieces = self._keeping_the_answer(pieces)

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.answer.sources

    @property
    def share_seen(self) -> float:
        return self.answer.share_seen

    def __iter__(self) -> Iterator[str]:
        return self._pieces

    def _keeping_the_answer(self, pieces: Generator[str, None, Answer]) -> Iterator[str]:
        self.answer = yield from pieces

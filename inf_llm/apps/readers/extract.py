"""What a reader gives."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .allowance import Allowance

Where = Mapping[str, int | str]  # A page, a slide, a sheet and row, a message or a cell.
Part = tuple[Where, str]


class Section(NamedTuple):
    """From character `start` on, a person would look `where` this says. Each line of a sheet is the next row."""

    start: int
    where: Where


@dataclass(frozen=True)
class Extract:
    """`gaps` name what a person would see, and the text lacks."""

    text: str
    sections: Sequence[Section] = ()
    gaps: Sequence[str] = ()

    @classmethod
    def of(cls, parts: Iterable[Part], gaps: Sequence[str] = (), between: str = "\n\n") -> Extract:
        texts: list[str] = []
        sections = []
        start = 0
        for where, text in parts:
            sections.append(Section(start, where))
            texts.append(text)
            start += len(text) + len(between)
        return cls(between.join(texts), sections, gaps)


Reader = Callable[[bytes, Allowance], Extract]


def counted(count: int, thing: str) -> list[str]:
    """As a gap, if there are any."""
    return [f"{count:,} {thing}{'s' * (count > 1)}"] if count else []

"""Words that are planted in a file, so that its places can be told in the converter's Markdown."""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterator, Sequence
from itertools import groupby

from .extract import Extract, Where

Part = tuple[Where, str]
_BETWEEN_CELLS = re.compile(r"(?<!\\)\|")


class Marks:
    """A mark starts a slide, or is one more cell of a sheet's row. `asides` follow the converter's text."""

    def __init__(self) -> None:
        self.asides: list[Part] = []
        self._places: list[Where] = []
        self._word = f"place{secrets.token_hex(4)}x"

    def of(self, **where: int | str) -> str:
        self._places.append(where)
        return f"{self._word}{len(self._places) - 1}"

    def placed(self, markdown: str, gaps: Sequence[str]) -> Extract:
        if self._word in markdown and "row" in self._places[0]:
            return Extract.of([*self._sheets(markdown), *self.asides], gaps, "\n")
        first, *rest = re.split(rf"{self._word}(\d+)", markdown)
        parts = [
            ({}, first),
            *((self._places[int(mark)], text) for mark, text in zip(rest[::2], rest[1::2], strict=True)),
        ]
        return Extract.of([(where, text.strip()) for where, text in (*parts, *self.asides) if text.strip()], gaps)

    def _sheets(self, markdown: str) -> Iterator[Part]:
        for sheet, marked in groupby(self._rows(markdown), lambda row: row[0]["sheet"]):
            rows = [(int(where["row"]), cells) for where, cells in marked]
            # A title may stand above the header.
            widest = max(sum(map(bool, cells)) for _, cells in rows)
            header = next(i for i, (_, cells) in enumerate(rows) if 2 * sum(map(bool, cells)) > widest)
            yield {"sheet": sheet}, f"## {sheet}"
            yield from (({"sheet": sheet, "row": row}, " ".join(filter(None, cells))) for row, cells in rows[:header])
            row, cells = rows[header]
            yield {"sheet": sheet, "row": row}, f"{_line(cells)}\n{_line(['---'] * len(cells))}"
            for _, run in groupby(enumerate(rows[header + 1 :]), lambda each: each[1][0] - each[0]):
                adjacent = [each for _, each in run]
                yield {"sheet": sheet, "row": adjacent[0][0]}, "\n".join(_line(cells) for _, cells in adjacent)

    def _rows(self, markdown: str) -> Iterator[tuple[Where, list[str]]]:
        for line in markdown.split("\n"):
            cells = [cell.strip() for cell in _BETWEEN_CELLS.split(line)[1:-1]]
            if mark := next((cell for cell in cells if cell.startswith(self._word)), None):
                cells.remove(mark)
                if any(cells):
                    yield self._places[int(mark.removeprefix(self._word))], cells


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"

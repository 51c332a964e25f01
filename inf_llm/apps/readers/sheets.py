"""The cells of a workbook, as one table for each sheet."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby

from .allowance import Allowance
from .blocks import table_header, table_row
from .extract import Extract, Part


@dataclass
class Sheet:
    """`rows` has each row's texts by their columns. `asides` are comments and text boxes, by their rows if any."""

    name: str
    allowance: Allowance
    rows: dict[int, dict[int, str]] = field(default_factory=dict)
    asides: list[tuple[int | None, str]] = field(default_factory=list)

    def add(self, number: int, cells: dict[int, str]) -> None:
        if filled := {column: text.strip() for column, text in cells.items() if text.strip()}:
            self.allowance.write(sum(map(len, filled.values())))
            self.rows[number] = filled

    def parts(self) -> Iterator[Part]:
        if self.rows or self.asides:
            yield {"sheet": self.name}, f"## {self.name}"
        if self.rows:
            yield from self._table()
        yield from (({"sheet": self.name} | ({"row": row} if row else {}), text) for row, text in self.asides)

    def _table(self) -> Iterator[Part]:
        columns = sorted({column for cells in self.rows.values() for column in cells})
        self.allowance.write(len(self.rows) * len(columns) * len(" | "))
        numbers = sorted(self.rows)
        # A title may stand above the header.
        widest = max(map(len, self.rows.values()))
        header = next(place for place, number in enumerate(numbers) if 2 * len(self.rows[number]) > widest)

        def cells_of(number: int) -> list[str]:
            return [self.rows[number].get(column, "") for column in columns]

        for number in numbers[:header]:
            yield self._at(number, " | ".join(self.rows[number].values()).replace("\n", "<br>"))
        yield self._at(numbers[header], table_header(cells_of(numbers[header])))
        for _, run in groupby(enumerate(numbers[header + 1 :]), lambda each: each[1] - each[0]):
            adjacent = [number for _, number in run]
            yield self._at(adjacent[0], "\n".join(table_row(cells_of(number)) for number in adjacent))

    def _at(self, row: int, text: str) -> Part:
        return {"sheet": self.name, "row": row}, text


def workbook_of(sheets: list[Sheet], gaps: list[str]) -> Extract:
    return Extract.of((part for sheet in sheets for part in sheet.parts()), gaps, "\n")

"""Finds the header of a table's row, without which the row means little."""

from __future__ import annotations

import csv
import re
from itertools import islice

import regex

_LINE = regex.compile(r"[^\r\n]+")
_LINE_START = regex.compile(r"(?r)[\r\n]")
_LINE_STOP = regex.compile(r"[\r\n]")
_MARKDOWN_TABLE = re.compile(r"^([ \t]*+\|.*+\n[ \t]*+\|[-:| \t]++\r?(?:\n|\Z))(?:[ \t]*+\|.*+\n?)*+", re.MULTILINE)
_LONGEST_ROW = 4096  # Characters.
_TITLE_LINES = 8  # That may stand above a file's header.


class Headers:
    """Of one text. A file's tables in Markdown are sought once, when the first of their rows is met."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._tables: dict[range, list[re.Match[str]]] = {}

    def of(self, block: range, whole: range) -> range | None:
        """If the block has rows of a table, in Markdown or as a file of separated values. `whole` is its file."""
        for row in _lines(self._text, whole_lines(self._text, block, whole)):
            if header := self._in_markdown(row, whole) or _of_the_file(self._text, row, whole):
                return header
        return None

    def _in_markdown(self, row: range, whole: range) -> range | None:
        if not self._text[row.start : row.stop].lstrip().startswith("|"):
            return None
        if whole not in self._tables:
            self._tables[whole] = list(_MARKDOWN_TABLE.finditer(self._text[whole.start : whole.stop]))
        at = row.start - whole.start
        table = next((each for each in self._tables[whole] if each.start() <= at < each.end()), None)
        return whole[table.start(1) : table.end(1)] if table else None


def whole_lines(text: str, block: range, whole: range) -> range:
    low = max(block.start - _LONGEST_ROW, whole.start)
    high = min(block.stop + _LONGEST_ROW, whole.stop)
    before = _LINE_START.search(text, low, block.start)
    after = _LINE_STOP.search(text, max(block.stop - 1, block.start), high)
    return range(before.end() if before else low, after.end() if after else high)


def _lines(text: str, part: range, most: int | None = None) -> list[range]:
    return [range(*line.span()) for line in islice(_LINE.finditer(text, part.start, part.stop), most)]


def _of_the_file(text: str, row: range, whole: range) -> range | None:
    """Its first line with as many fields as the row, if all that follow have too."""
    top = _lines(text, whole[: _TITLE_LINES * _LONGEST_ROW], 2 * _TITLE_LINES)
    for delimiter in ",\t;|":
        if (count := len(_fields(text, row, delimiter))) > 1:
            fields = [_fields(text, line, delimiter) for line in top]
            fits = [len(own) == count for own in fields]
            # A sheet that is saved as text pads its title with empty fields.
            filled = [sum(map(bool, own)) * is_fit for own, is_fit in zip(fields, fits, strict=True)]
            first = next((at for at, own in enumerate(filled[:_TITLE_LINES]) if 2 * own > max(filled)), len(fits))
            # A field may hold a line's end, so not each line is a row.
            if sum(fits) > 2 and 2 * sum(fits) > len(fits) - first > 0:
                return range(top[first].start, top[first].stop + 1)
    return None


def _fields(text: str, line: range, delimiter: str) -> list[str]:
    if len(line) > _LONGEST_ROW:
        return []
    return next(csv.reader([text[line.start : line.stop]], delimiter=delimiter))

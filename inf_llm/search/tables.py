"""Finds the header of a table's row, without which the row means little."""

from __future__ import annotations

import csv
from itertools import islice

import regex

_LINE = regex.compile(r"[^\r\n]+")
_LINE_START = regex.compile(r"(?r)[\r\n]")
_LINE_STOP = regex.compile(r"[\r\n]")
_ABOVE_A_TABLE = regex.compile(r"(?r)\n(?![ \t]*\|)")
_MARKDOWN_HEADER = regex.compile(r"[ \t]*\|.*\n[ \t]*\|[-:| \t]+\r?(?:\n|\Z)")
_LONGEST_ROW = 4096  # Characters.
_TITLE_LINES = 8  # That may stand above a file's header.


def header_for(text: str, block: range, whole: range) -> range | None:
    """If the block has rows of a table, in Markdown or as a file of separated values. `whole` is its file."""
    for row in _lines(text, whole_lines(text, block, whole)):
        if header := _in_markdown(text, row, whole) or _of_the_file(text, row, whole):
            return header
    return None


def whole_lines(text: str, block: range, whole: range) -> range:
    low = max(block.start - _LONGEST_ROW, whole.start)
    high = min(block.stop + _LONGEST_ROW, whole.stop)
    before = _LINE_START.search(text, low, block.start)
    after = _LINE_STOP.search(text, max(block.stop - 1, block.start), high)
    return range(before.end() if before else low, after.end() if after else high)


def _lines(text: str, part: range, most: int | None = None) -> list[range]:
    return [range(*line.span()) for line in islice(_LINE.finditer(text, part.start, part.stop), most)]


def _in_markdown(text: str, row: range, whole: range) -> range | None:
    if not text[row.start : row.stop].lstrip().startswith("|"):
        return None
    above = _ABOVE_A_TABLE.search(text, whole.start, row.stop)
    top = text.find("\n", above.end() if above else whole.start, row.start) + 1
    # The table starts on the line after that one, or at the file's very start.
    starts = [top] if above else [whole.start, top]
    found = next(filter(None, (_MARKDOWN_HEADER.match(text, start, whole.stop) for start in starts)), None)
    return range(*found.span()) if found else None


def _of_the_file(text: str, row: range, whole: range) -> range | None:
    """Its first line with as many fields as the row, if all that follow have too."""
    top = _lines(text, whole[: _TITLE_LINES * _LONGEST_ROW], 2 * _TITLE_LINES)
    for delimiter in ",\t;|":
        if (count := _fields(text, row, delimiter)) > 1:
            fits = [_fields(text, line, delimiter) == count for line in top]
            first = fits.index(True) if True in fits[:_TITLE_LINES] else len(fits)
            # A field may hold a line's end, so not each line is a row.
            if sum(fits) > 2 and 2 * sum(fits) > len(fits) - first > 0:
                return range(top[first].start, top[first].stop + 1)
    return None


def _fields(text: str, line: range, delimiter: str) -> int:
    if len(line) > _LONGEST_ROW:
        return 0
    return len(next(csv.reader([text[line.start : line.stop]], delimiter=delimiter)))

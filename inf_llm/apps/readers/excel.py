"""Excel's workbooks: by openpyxl, and the older format by xlrd. What is hidden or filtered is read too."""

from __future__ import annotations

import html
import io
import re
import warnings
from collections.abc import Iterator
from typing import Any

from ...system.extras import require
from .allowance import Allowance
from .blocks import struck_out
from .cell_values import shown
from .extract import Extract, counted
from .open_xml import comments_on, gaps_in, listed, paragraphs
from .package import Package
from .sheets import Sheet, workbook_of

Cell = Any  # openpyxl's or xlrd's.

_IN_ROWS = r"xl/(worksheets/[^/]*|sharedStrings)\.xml"
# The built-in formats of East Asian and Thai dates, which openpyxl does not know.
_LOCAL_DATES = frozenset([*range(27, 37), *range(50, 59), *range(71, 82)])
_NEVER_CALCULATED = re.compile(rb"</(?:\w+:)?f>(?:<(?:\w+:)?v ?/>|<v></v>)?</")
_SHIFTED = re.compile(rb'(vertAlign val="(super|sub)script"(?:[^>]*>){1,12}?<(?:\w+:)?t(?: [^>]*)?>)')
_MARGIN = re.compile(rb"<(?:\w+:)?(?:odd|even|first)(?:Header|Footer)>([^<]+)<")
_STRICT = re.compile(rb"purl\.oclc\.org/ooxml/(spreadsheetml|officeDocument)/")


def read(data: bytes, allowance: Allowance) -> Extract:
    package = Package(data, allowance, _IN_ROWS)
    for name in package.texts():
        if (changed := _for_openpyxl(part := package.read(name))) != part:
            package.replaced[name] = changed
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are about what it could not write again.
        book = _Workbook(package.pack() if package.replaced else data)
        sheets = []
        for entry, name in listed(package, "xl/workbook.xml", "sheet"):
            sheets.append(sheet := Sheet(entry.get("name"), allowance))
            book.fill(sheet, has_bare_formulas=bool(_NEVER_CALCULATED.search(package.read(name))))
            sheet.asides += _asides(package, name, sheet.name)
    return workbook_of(sheets, gaps_in(package) + counted(book.bare_formulas, "formula's missing result"))


def _for_openpyxl(part: bytes) -> bytes:
    """It knows only the usual namespaces, and drops what raises or lowers a part of a cell."""
    part = _STRICT.sub(rb"schemas.openxmlformats.org/\1/2006/", part)
    return _SHIFTED.sub(lambda found: found[1] + (b"^" if found[2] == b"super" else b"_"), part)


class _Workbook:
    """A program that writes a formula seldom stores its result. Then the formula stands in its place."""

    def __init__(self, data: bytes) -> None:
        self._openpyxl = require("openpyxl", "documents")
        self._values, self._formulas = (
            self._openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=is_values, keep_links=False)
            for is_values in (True, False)
        )
        self.bare_formulas = 0

    def fill(self, sheet: Sheet, has_bare_formulas: bool) -> None:
        formulas = _rows_of(self._formulas[sheet.name]) if has_bare_formulas else None
        for number, row in enumerate(_rows_of(self._values[sheet.name]), 1):
            sheet.allowance.write(len(row) // 16)  # Empty cells take time too.
            cells = {cell.column: self._text(cell) for cell in row if cell.value is not None}
            for cell, written in zip(row, next(formulas) if formulas else (), strict=False):
                if written.data_type == "f" and cell.value is None and cell.data_type == "n":
                    cells[written.column] = getattr(written.value, "text", str(written.value))
                    self.bare_formulas += 1
            sheet.add(number, cells)

    def _text(self, cell: Cell) -> str:
        value = cell.value
        if cell.data_type == "n" and cell.style_array.numFmtId in _LOCAL_DATES and 0 <= value < 2_958_466:
            value = self._openpyxl.utils.datetime.from_excel(value, self._values.epoch)
        return struck_out(shown(value, cell.number_format), cell.has_style and bool(cell.font.strike))


def _rows_of(worksheet: Any) -> Iterator[tuple[Cell, ...]]:
    """A sheet may misstate its size, or be only a chart."""
    if hasattr(worksheet, "reset_dimensions"):
        worksheet.reset_dimensions()
        yield from worksheet.iter_rows()


def _asides(package: Package, name: str, sheet: str) -> Iterator[tuple[int | None, str]]:
    for comment in comments_on(package, name, "comment"):
        cell = comment.get("ref")
        words = " ".join("".join(comment.itertext()).split())
        yield int(re.findall(r"\d+", cell)[0]), f"[Comment on {sheet}!{cell}: {words}]"
    drawings = [part for part in package.related(name).values() if re.fullmatch(r".*/drawings/.*\.xml", part)]
    drawings += [part for drawing in drawings for part in package.related(drawing).values() if part.endswith(".xml")]
    for drawing in filter(package.__contains__, drawings):
        yield from ((None, text) for text in paragraphs(package.parsed(drawing)))
    for margin in _MARGIN.findall(package.read(name)):
        yield None, " ".join(re.sub(r'&(?:"[^"]*"|\d+|K\w{6}|[A-Z])', " ", html.unescape(margin.decode())).split())


def read_older(data: bytes, allowance: Allowance) -> Extract:
    xlrd = require("xlrd", "documents")
    book = xlrd.open_workbook(file_contents=data, formatting_info=True, ragged_rows=True, logfile=io.StringIO())

    def text_of(cell: Cell) -> str:
        style = book.xf_list[cell.xf_index]
        value = cell.value
        if cell.ctype == xlrd.XL_CELL_DATE and 0 <= value < 2_958_466:
            moment = xlrd.xldate_as_datetime(value, book.datemode)
            value = moment.time() if value < 1 else moment
        elif cell.ctype in (xlrd.XL_CELL_BOOLEAN, xlrd.XL_CELL_ERROR):
            value = bool(value) if cell.ctype == xlrd.XL_CELL_BOOLEAN else xlrd.error_text_from_code.get(value)
        text = shown(value, book.format_map[style.format_key].format_str or "")
        return struck_out(text, bool(book.font_list[style.font_index].struck_out))

    sheets = []
    for worksheet in book.sheets():
        sheets.append(sheet := Sheet(worksheet.name, allowance))
        for number, row in enumerate(worksheet.get_rows(), 1):
            sheet.add(number, {column: text_of(cell) for column, cell in enumerate(row) if cell.value != ""})
        sheet.asides += [(row + 1, f"[Comment: {note.text}]") for (row, _), note in worksheet.cell_note_map.items()]
    return workbook_of(sheets, ["any text boxes, pictures and raised characters of this older format"])

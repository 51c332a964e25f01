"""OpenDocument's files. What anydoc would leave out is first written into their text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from .allowance import Allowance
from .blocks import text_of
from .extract import Extract, Part, counted
from .package import Element, Package, attribute, tag_of
from .sheets import Sheet, workbook_of

_CONTENT = "content.xml"
_STYLES = "styles.xml"
_VALUES = ("value", "date-value", "time-value", "boolean-value", "string-value")
_SPACES = {"s": " ", "tab": " ", "line-break": "\n"}


def read_text(data: bytes, allowance: Allowance) -> Extract:
    package = _prepared(data, allowance)
    parts: list[Part] = [({}, text_of(package.pack(), "odt"))]
    for name in package.names(_STYLES):
        for part in ("header", "footer"):
            kinds = (f"{{*}}{part}{pages}" for pages in ("", "-left", "-first"))
            lines = (line for each in package.parsed(name).iter(*kinds) for line in _paragraphs(each))
            parts.append(({"part": part}, "\n".join(dict.fromkeys(lines))))
    return Extract.of((part for part in parts if part[1]), _gaps_in(package))


def read_slides(data: bytes, allowance: Allowance) -> Extract:
    """anydoc does not say where a slide ends, so it is given one at a time."""
    package = _prepared(data, allowance)
    pages = list(package.parsed(_CONTENT).iter("{*}page"))
    holder = package.parsed(_CONTENT).find("{*}body/{*}presentation")
    parts: list[Part] = []
    for number, page in enumerate(pages, 1):
        holder[:] = [page]
        comments = [each.tail for each in page.findall("{*}annotation")]
        texts = [text_of(package.pack(["mimetype", _CONTENT, _STYLES]), "odp"), *comments]
        parts.append(({"slide": number}, "\n\n".join(texts).strip()))
    return Extract.of((part for part in parts if part[1]), _gaps_in(package))


def read_sheets(data: bytes, allowance: Allowance) -> Extract:
    """A cell holds its text as it is shown."""
    package = Package(data, allowance, _CONTENT)
    shifts = _shifts(package, [_STYLES])
    sheets = [Sheet("", allowance)]
    number = 1
    for element in package.streamed(_CONTENT, "{*}automatic-styles", "{*}table-row", "{*}table", "{*}shapes"):
        if tag_of(element) == "automatic-styles":
            shifts |= _shifts_in(element)
        elif tag_of(element) == "shapes":
            sheets[-1].asides += [(None, text) for text in _paragraphs(element)]
        elif tag_of(element) == "table":
            sheets[-1].name = attribute(element, "name") or ""
            sheets.append(Sheet("", allowance))
            number = 1
        else:
            _mark_shifts(element, shifts)
            number += _add_row(sheets[-1], number, element)
    return workbook_of(sheets, _gaps_in(package))


def _add_row(sheet: Sheet, number: int, row: Element) -> int:
    """Returns how many rows it stands for."""
    sheet.asides += [(number, _emptied(comment)) for comment in list(row.iter("{*}annotation"))]
    cells: dict[int, str] = {}
    column = 0
    for cell in row:
        repeats = int(attribute(cell, "number-columns-repeated") or 1)
        if text := "\n".join(_paragraphs(cell)) or _value_of(cell):
            sheet.allowance.write(16 * (repeats - 1))
            cells |= dict.fromkeys(range(column, column + repeats), text)
        column += repeats
    repeats = int(attribute(row, "number-rows-repeated") or 1)
    sheet.allowance.write(16 * (repeats - 1) * len(cells))
    for each in range(number, number + repeats) if cells else ():
        sheet.add(each, cells)
    return repeats


def _value_of(cell: Element) -> str:
    """A program may have written no text for it, and for a formula no result."""
    return next(filter(None, (attribute(cell, name) for name in (*_VALUES, "formula"))), "").removeprefix("of:")


def _gaps_in(package: Package) -> list[str]:
    return counted(package.pictures, "picture") + counted(len(package.names(r".+/content\.xml")), "chart or formula")


def _prepared(data: bytes, allowance: Allowance) -> Package:
    package = Package(data, allowance)
    shifts = _shifts(package, [_STYLES, _CONTENT])
    _mark_shifts(package.parsed(_CONTENT), shifts)
    for comment in list(package.parsed(_CONTENT).iter("{*}annotation")):
        comment.tail = f" {_emptied(comment)}{comment.tail or ''}"
    return package


def _shifts(package: Package, names: list[str]) -> dict[str | None, str]:
    roots = (package.parsed(name) for name in names if name in package)
    return {style: mark for root in roots for style, mark in _shifts_in(root).items()}


def _shifts_in(root: Element) -> dict[str | None, str]:
    """The styles that raise or lower text, each with its mark. Without that, ten cubed would be 103."""
    shifts = {}
    for properties in root.iter("{*}text-properties"):
        if position := (attribute(properties, "text-position") or "").partition(" ")[0].rstrip("%0"):
            shifts[attribute(properties.getparent(), "name")] = "_" if position.startswith(("sub", "-")) else "^"
    return shifts


def _mark_shifts(root: Element, shifts: Mapping[str | None, str]) -> None:
    for span in root.iter("{*}span") if shifts else ():
        if mark := shifts.get(attribute(span, "style-name")):
            span.text = mark + (span.text or "")


def _emptied(comment: Element) -> str:
    """Its text, which would otherwise run into the words beside it."""
    text = " ".join(_paragraphs(comment))
    del comment[:]
    return f"[Comment: {text}]"


def _paragraphs(element: Element) -> Iterator[str]:
    around = next(element.iterancestors("{*}p"), None)
    outermost = (each for each in element.iter("{*}p", "{*}h") if next(each.iterancestors("{*}p"), None) is around)
    return filter(None, ("".join(_pieces(paragraph)).strip() for paragraph in outermost))


def _pieces(element: Element) -> Iterator[str]:
    yield element.text or _SPACES.get(tag_of(element), "")
    for child in element:
        yield from _pieces(child)
        yield child.tail or ""

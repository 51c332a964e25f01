"""Prepares OpenDocument's files for the converter."""

from __future__ import annotations

from .marks import Marks
from .package import Element, Package, attribute, nested, paragraphs

_TEXT = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"


def prepare_text(package: Package, marks: Marks) -> None:
    for comment in list(package.parsed("content.xml").iter("{*}annotation")):
        text = _emptied(comment)
        comment.tail = f" {text}{comment.tail or ''}"
    for name in package.names("styles.xml"):
        for part in ("header", "footer"):
            kinds = (f"{{*}}{part}{pages}" for pages in ("", "-left", "-first"))
            lines = (line for each in package.parsed(name).iter(*kinds) for line in paragraphs(each))
            marks.asides.append(({"part": part}, "\n".join(dict.fromkeys(lines))))


def prepare_slides(package: Package, marks: Marks) -> None:
    for number, page in enumerate(package.parsed("content.xml").iter("{*}page"), 1):
        nested(page, "frame", "text-box", f"{_TEXT}p", text=marks.of(slide=number), at=0)
        marks.asides += [({"slide": number}, _emptied(comment)) for comment in list(page.iter("{*}annotation"))]


def prepare_sheets(package: Package, marks: Marks) -> None:
    for table in list(package.parsed("content.xml").iter("{*}table")):
        sheet = attribute(table, "name") or ""
        table.insert(0, table.makeelement(f"{table.tag}-column"))
        number = 1
        for row in list(table.iter("{*}table-row")):
            marks.asides += [
                ({"sheet": sheet, "row": number}, _emptied(each)) for each in list(row.iter("{*}annotation"))
            ]
            if any(len(cell) or attribute(cell, "value-type") for cell in row):
                nested(row, "table-cell", f"{_TEXT}p", text=marks.of(sheet=sheet, row=number), at=0)
            number += int(attribute(row, "number-rows-repeated") or 1)


def _emptied(comment: Element) -> str:
    """Its text. The converter would run that into the words beside it."""
    text = " ".join(paragraphs(comment))
    del comment[:]
    return f"[Comment: {text}]"

"""Prepares the files of Word, PowerPoint and Excel for the converter."""

from __future__ import annotations

import re
from collections.abc import Iterator

from .marks import Marks
from .package import Element, Package, attribute, nested, paragraphs

_DRAWING = "{http://schemas.openxmlformats.org/drawingml/2006/main}"
_OFF = ("0", "false", "off")
# Symbol fonts have these in places of their own.
_SYMBOLS = {
    "Wingdings": {"FB": "✗", "FC": "✓", "FD": "☒", "FE": "☑", "A8": "☐", "6F": "☐", "71": "☐", "78": "☒"},
    "Wingdings 2": {"4F": "✗", "50": "✓", "52": "☑", "53": "☒", "54": "☒", "A3": "☐"},
}
_UNKNOWN_SYMBOL = "\ufffd"


def prepare_text(package: Package, marks: Marks) -> None:
    comments = {
        attribute(comment, "id"): " ".join(paragraphs(comment))
        for name in package.names(r"word/comments\d*\.xml")
        for comment in package.parsed(name).iter("{*}comment")
    }
    for name in package.names(r"word/(document\d*|footnotes|endnotes)\.xml"):
        for run in list(package.parsed(name).iter("{*}r")):
            for at, text in reversed(list(_unwritten(run, comments))):
                nested(run, "t", text=text, at=at)
    for name in package.names(r"word/(header|footer)\d*\.xml"):
        aside = {"part": re.sub(r"word/|\d*\.xml", "", name)}, "\n".join(paragraphs(package.parsed(name)))
        if aside not in marks.asides:
            marks.asides.append(aside)
    marks.asides += [({"part": "comment"}, f"[Comment: {text}]") for text in comments.values()]


def prepare_slides(package: Package, marks: Marks) -> None:
    for number, (_, name) in enumerate(_listed(package, "ppt/presentation.xml", "sldId"), 1):
        for shapes in package.parsed(name).findall("{*}cSld/{*}spTree"):
            nested(shapes, "sp", "txBody", f"{_DRAWING}p", "r", "t", text=marks.of(slide=number), at=0)
        for comment in _comments(package, name, "cm"):
            text = " ".join([*(each.text or "" for each in comment.iter("{*}text")), *paragraphs(comment)])
            marks.asides.append(({"slide": number}, f"[Comment on slide {number}: {text}]"))


def prepare_sheets(package: Package, marks: Marks) -> None:
    for entry, name in _listed(package, "xl/workbook.xml", "sheet"):
        sheet = entry.get("name")
        rows = package.parsed(name).findall("{*}sheetData/{*}row")
        column = _letters(1 + max(map(_width, rows), default=0))
        number = 0
        for row in rows:
            number = int(row.get("r", number + 1))
            if _width(row):
                nested(row, "c", "is", "t", text=marks.of(sheet=sheet, row=number)).attrib.update(
                    {"r": f"{column}{number}", "t": "inlineStr"}
                )
        for columns in package.parsed(name).findall("{*}cols/{*}col"):
            if int(columns.get("max", 0)) >= _number(column):  # The marks would be hidden too.
                columns.attrib.pop("hidden", None)
        for comment in _comments(package, name, "comment"):
            cell = comment.get("ref")
            where = {"sheet": sheet, "row": int(re.findall(r"\d+", cell)[0])}
            marks.asides.append(
                (where, f"[Comment on {sheet}!{cell}: {' '.join(''.join(comment.itertext()).split())}]")
            )


def _unwritten(run: Element, comments: dict[str | None, str]) -> Iterator[tuple[int, str]]:
    """What a run shows besides its text, each with its place among the run's children. It takes from `comments`."""
    for at, child in enumerate(run):
        kind = str(child.tag).rpartition("}")[2]
        if kind == "commentReference" and (text := comments.pop(attribute(child, "id"), "")):
            yield at, f" [Comment: {text}]"
        elif kind == "sym":
            known = _SYMBOLS.get(attribute(child, "font") or "", {})
            yield at, known.get((attribute(child, "char") or "")[-2:].upper(), _UNKNOWN_SYMBOL)
        elif kind == "fldChar":
            yield from ((at, _tick(box)) for box in child.iter("{*}checkBox"))
        elif kind == "rPr" and _is_raised(child) and run.find("{*}t") is not None:
            yield at + 1, "^"


def _tick(box: Element) -> str:
    states = [*box.iter("{*}checked"), *box.iter("{*}default")]
    return "☒" if states and attribute(states[0], "val") not in _OFF else "☐"


def _is_raised(properties: Element) -> bool:
    return any(attribute(each, "val") == "superscript" for each in properties.findall("{*}vertAlign"))


def _listed(package: Package, index: str, tag: str) -> list[tuple[Element, str]]:
    """The slides or sheets in their order, each with its part."""
    parts = package.related(index)
    entries = package.parsed(index).findall(f"*/{{*}}{tag}")
    return [(entry, parts[key]) for entry in entries for name, key in entry.items() if name.endswith("}id")]


def _comments(package: Package, name: str, tag: str) -> Iterator[Element]:
    for part in package.related(name).values():
        if "comment" in part.lower() and package.names(re.escape(part)) and part.endswith(".xml"):
            yield from package.parsed(part).iter(f"{{*}}{tag}")


def _width(row: Element) -> int:
    """The number of its last column that has a value."""
    filled = [(at, cell) for at, cell in enumerate(row, 1) if len(cell)]
    return max(filled[-1][0], _number(filled[-1][1].get("r", ""))) if filled else 0


def _number(cell: str) -> int:
    letters = cell.rstrip("0123456789")
    return sum((ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))


def _letters(number: int) -> str:
    return _letters((number - 1) // 26) + chr(ord("A") + (number - 1) % 26) if number else ""

"""The paragraphs, lists and tables that anydoc finds in a file, as text. Their characters stay as they are."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from ...system.extras import require

Node = Any  # Of anydoc's model of a document.

_ROMAN = "1000 m 900 cm 500 d 400 cd 100 c 90 xc 50 l 40 xl 10 x 9 ix 5 v 4 iv 1 i".split()


def text_of(data: bytes, kind: str) -> str:
    document = require("anydoc", "documents").to_document(data, kind)
    writer = _Writer({note.id: number for number, note in enumerate(document.notes, 1)})
    notes = (f"[^{number}]: {writer.blocks(note.blocks)}" for number, note in enumerate(document.notes, 1))
    return "\n\n".join([writer.blocks(document.blocks), *notes]).strip()


def table_row(cells: Iterable[str]) -> str:
    """As Markdown has it, so that a search can find its header."""
    inner = " | ".join(cell.replace("|", "\\|").replace("\n", "<br>") for cell in cells)
    return f"| {inner} |"


def table_header(cells: Sequence[str]) -> str:
    return f"{table_row(cells)}\n{table_row(['---'] * len(cells))}"


class _Writer:
    """Bold and italics are left out, since their marks would split words and numbers."""

    def __init__(self, notes: dict[str, int]) -> None:
        self._notes = notes

    def blocks(self, blocks: Iterable[Node], between: str = "\n\n") -> str:
        return between.join(filter(str.strip, map(self._block, blocks)))

    def _block(self, block: Node) -> str:
        match block.kind:
            case "list":
                return "\n".join(self._items(block.list))
            case "table":
                return self._table(block.table)
            case "block_quote":
                return self.blocks(block.blocks)
            case "code_block":
                return f"```{block.lang or ''}\n{block.text}\n```"
            case "math":
                return f"$${block.text}$$"
        text = self._line(block.content or ()).strip()
        return f"{'#' * block.level} {text}" if block.kind == "heading" and text else text

    def _items(self, items: Node) -> Iterator[str]:
        for number, item in enumerate(items.items, items.start):
            text = self.blocks(item.blocks, "\n").replace("\n", "\n  ")
            yield f"{item.marker_label or _marker(items.marker, number)} {text}"

    def _table(self, table: Node) -> str:
        rows = [[self.blocks(slot.cell.blocks, "\n") if slot.cell else "" for slot in row] for row in table.grid]
        if table.kind == "layout":
            return "\n\n".join(cell for row in rows for cell in row if cell)
        first, *rest = [row for row in rows if any(row)] or [[]]
        return "\n".join([table_header(first), *map(table_row, rest)]) if first else ""

    def _line(self, inlines: Iterable[Node]) -> str:
        runs = groupby(inlines, lambda inline: bool(inline.style and inline.style.strike))
        return "".join(struck_out("".join(map(self._inline, run)), is_struck) for is_struck, run in runs)

    def _inline(self, inline: Node) -> str:
        match inline.kind:
            case "link":
                return self._line(inline.content)
            case "note_ref":
                return f"[^{self._notes.get(inline.note_id, '')}]"
            case "line_break":
                return "\n"
            case "math":
                return f"${inline.text}$"
            case "checkbox":
                return "☒" if inline.checked else "☐"
        return inline.text or ""


def struck_out(text: str, is_struck: bool) -> str:
    words = text.strip()
    return text.replace(words, f"~~{words}~~", 1) if is_struck and words else text


def _marker(kind: str, number: int) -> str:
    if kind == "bullet":
        return "-"
    label = str(number)
    if kind.endswith("alpha") and 0 < number <= 26:
        label = chr(ord("a") + number - 1)
    if kind.endswith("roman") and 0 < number < 4000:
        label = _in_roman(number)
    return f"{label.upper() if kind.startswith('upper') else label}."


def _in_roman(number: int) -> str:
    letters = ""
    for value, sign in zip(map(int, _ROMAN[::2]), _ROMAN[1::2], strict=True):
        count, number = divmod(number, value)
        letters += sign * count
    return letters

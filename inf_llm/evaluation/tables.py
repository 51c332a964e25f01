"""Rows of cells as Markdown, CSV and LaTeX. Whatever a cell holds stays text."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Sequence

from ..display.plain_text import without_controls

Rows = Sequence[Sequence[object]]  # The first is the header.

_NUMERIC = re.compile(r"[-+\d.,\[\] ]*(\([\w=, ]*\))?")
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    **{c: f"\\{c}" for c in "&%$#_{}"},
}


def as_markdown(rows: Rows) -> str:
    def escaped(text: str) -> str:
        live = r"[\\`*\[\]<>|&~$@!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
        return text if _NUMERIC.fullmatch(text) and "](" not in text else re.sub(live, r"\\\g<0>", text)

    cells = [[escaped(_text(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "".join("| " + " | ".join(map(str.ljust, row, widths)) + " |\n" for row in cells)


def as_csv(rows: Rows) -> str:
    """A spreadsheet would take text that starts with one of = + - @ for a formula."""
    out = io.StringIO()
    for row in rows:
        csv.writer(out).writerow(re.sub(r"^(?=[-=+@])", "'", _text(x)) if isinstance(x, str) else x for x in row)
    return out.getvalue()


def as_latex(rows: Rows, text_columns: int) -> str:
    """It needs the booktabs package."""
    lines = [" & ".join(_text(cell).translate(str.maketrans(_LATEX)) for cell in row) + r" \\" for row in rows]
    start = rf"\begin{{tabular}}{{{'l' * text_columns:r<{len(rows[0])}}}}"
    return "\n".join([start, r"\toprule", lines[0], r"\midrule", *lines[1:], r"\bottomrule", "\\end{tabular}\n"])


def _text(cell: object) -> str:
    return "-" if cell is None else " ".join(without_controls(str(cell)).split())

"""Rows of cells as Markdown, CSV and LaTeX. Whatever a cell holds stays text."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Sequence

from tabulate import tabulate

from .plain_text import without_controls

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


class Latex(str):
    """A cell of our own markup, which `as_latex` leaves as it is."""


def as_markdown(rows: Rows) -> str:
    def escaped(text: str) -> str:
        live = r"[\\`*\[\]<>|&~$@!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
        return text if _NUMERIC.fullmatch(text) and "](" not in text else re.sub(live, r"\\\g<0>", text)

    header, *body = ([escaped(_text(cell)) for cell in row] for row in rows)
    return tabulate(body, header, "github", disable_numparse=True) + "\n"


def as_csv(rows: Rows) -> str:
    """A spreadsheet would take text that starts with one of = + - @ for a formula."""
    out = io.StringIO()
    for row in rows:
        csv.writer(out).writerow(re.sub(r"^(?=[-=+@])", "'", _text(x)) if isinstance(x, str) else x for x in row)
    return out.getvalue()


def as_latex(rows: Rows) -> str:
    """It needs the booktabs package."""
    header, *body = (" & ".join(map(_latex_cell, row)) + r" \\" for row in rows)
    columns = "l" + "c" * (len(rows[0]) - 1)
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *body, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", ""])


def _latex_cell(cell: object) -> str:
    return cell if isinstance(cell, Latex) else _text(cell).translate(str.maketrans(_LATEX))


def _text(cell: object) -> str:
    return "-" if cell is None else " ".join(without_controls(str(cell)).split())

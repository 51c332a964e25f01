"""PDF, by pypdf."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from io import BytesIO
from itertools import pairwise
from typing import Any, NamedTuple

from ...system.extras import require
from .allowance import Allowance
from .extract import Extract, counted

_ODDITIES = (AttributeError, LookupError, TypeError, ValueError)
_SMALLER = 0.85


class _Run(NamedTuple):
    text: str
    size: float
    height: float


def read(data: bytes, allowance: Allowance) -> Extract:
    """What was typed into a page follows its text."""
    texts = []
    unread = []
    pictures = 0
    for number, page in enumerate(require("pypdf", "documents").PdfReader(BytesIO(data)).pages, 1):
        try:
            text = _text_of_a_page(page)
            is_scan = not text.strip() and (drawing := page.get_contents()) is not None and drawing.get_data().strip()
        except MemoryError:
            raise
        except Exception:  # One page's damage does not cost the others.
            text, is_scan = "", True
        if is_scan:
            unread.append(str(number))
        else:
            pictures += _pictures(page)
        texts.append("\n".join([text, *_typed_into(page)]).replace("\f", " "))
    gaps = [f"page {number}, which is a scan or is damaged" for number in unread] + counted(pictures, "picture")
    return Extract.of((({"page": number}, text) for number, text in enumerate(texts, 1)), gaps, "\n\f")


def _text_of_a_page(page: Any) -> str:
    """Small digits that follow large ones are raised or lowered, and would otherwise join their number."""
    runs: list[_Run] = []

    def note(text: str, scene: Sequence[float], line: Sequence[float], font: object, size: float) -> None:
        if text:
            runs.append(_Run(text, abs(size * line[3] * scene[3]), line[5] * scene[3] + scene[5]))

    whole: str = page.extract_text(visitor_text=note)
    if "".join(run.text for run in runs) != whole:
        return whole
    return "".join(_mark_between(*pair) + pair[1].text for pair in pairwise([_Run("", 0, 0), *runs]))


def _mark_between(earlier: _Run, later: _Run) -> str:
    is_one_number = earlier.text[-1:].isdigit() and (later.text[0].isdigit() or later.text[0] in "-−+")
    if not (is_one_number and later.size < _SMALLER * earlier.size):
        return ""
    return "_" if later.height < earlier.height else "^"


def _pictures(page: Any) -> int:
    try:
        return sum(each.get_object().get("/Subtype") == "/Image" for each in page["/Resources"]["/XObject"].values())
    except _ODDITIES:
        return 0


def _typed_into(page: Any) -> list[str]:
    """The values of a form, and annotations."""
    typed = []
    for annotation in page.annotations if isinstance(page.annotations, list) else ():
        with suppress(*_ODDITIES):
            typed.append(_text_of(annotation.get_object()))
    return list(dict.fromkeys(filter(None, typed)))


def _text_of(annotation: Any) -> str:
    if annotation.get("/Subtype") not in ("/Widget", "/Link", "/Popup"):
        return _as_text(annotation["/Contents"]).replace("\r", "\n")
    value = annotation.get_inherited("/V")
    if annotation.get("/Subtype") != "/Widget" or value is None:
        return ""
    label = annotation.get_inherited("/TU") or annotation.get_inherited("/T")
    return f"{label}: {text}" if (text := _as_text(value)) else ""


def _as_text(value: Any) -> str:
    value = value.get_object()
    if isinstance(value, list):
        return ", ".join(map(_as_text, value))
    if hasattr(value, "get_data"):  # A long text may be a stream.
        value = require("pypdf.generic", "documents").create_string_object(value.get_data())
    return str(value).removeprefix("/") if isinstance(value, str | int | float) else ""

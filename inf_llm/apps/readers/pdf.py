"""PDF, by pypdf."""

from __future__ import annotations

from contextlib import suppress
from io import BytesIO
from typing import Any

from ...system.extras import require
from .extract import Extract, counted

_ODDITIES = (AttributeError, LookupError, TypeError, ValueError)


def read(data: bytes, encoding: str | None) -> Extract:
    """What was typed into a page follows its text."""
    texts = []
    unread = []
    pictures = 0
    for number, page in enumerate(require("pypdf", "documents").PdfReader(BytesIO(data)).pages, 1):
        try:
            text = page.extract_text()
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

"""Office files, EPUB and RTF, by anydoc. Its hosted OCR serves only PDF, which it is never given.

It reads numbering, tables, charts and numbers as they are shown. What it leaves out is first written into the file's
text: comments, headers, some ticks, and marks for the places that a person would look for.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial

from ...system.extras import require
from . import open_document, open_xml
from .extract import Extract, counted
from .marks import Marks
from .package import Package

Prepare = Callable[[Package, Marks], None]

# Code stays as it is. Elsewhere, marks of emphasis would split words and numbers, and escapes are not what one sees.
_MARKUP = re.compile(
    r"(?P<code>^```.*?^```|`[^`\n]+`)|\\(?P<escaped>[!-/:-@\[-`{}~\n])|\*{2,3}|(?<=\d)\*(?=\d)", re.S | re.M
)
_HEADLESS_TABLE = re.compile(r"^\|(?:  \|)+\n(\|(?: --- \|)+)\n(\|.*)", re.M)  # Its first row usually is the header.
_RTF_ASIDE = re.compile(rb"\{\\(?:\*\\)?(header|footer|annotation)[lrf]?(?![a-z]) ?")
_RAISED = re.compile(rb"(<sup\b[^<>]*(?<!/)>)")


def _markdown(data: bytes, kind: str) -> str:
    text = require("anydoc", "documents").to_markdown_bytes(data, kind, ocr="reject")
    text = _HEADLESS_TABLE.sub(r"\2\n\1", text)
    return _MARKUP.sub(lambda found: found["code"] or found["escaped"] or "", text).strip()


def _read_package(kind: str, prepare: Prepare, data: bytes, encoding: str | None) -> Extract:
    package = Package(data)
    marks = Marks()
    prepare(package, marks)
    return marks.placed(_markdown(package.pack(), kind), counted(package.pictures, "picture"))


def _prepare_epub(package: Package, marks: Marks) -> None:
    if package.names("META-INF/rights.xml"):
        raise ValueError("it is protected by DRM")
    for name in package.names(r".*\.x?html?"):
        package.replaced[name] = _RAISED.sub(rb"\1^", package.read(name))


def _read_rtf(data: bytes, encoding: str | None) -> Extract:
    def shown(found: re.Match[bytes]) -> bytes:
        return b"{ (Comment) " if found[1] == b"annotation" else b"{"

    return Extract(_markdown(_RTF_ASIDE.sub(shown, data), "rtf"), gaps=counted(data.count(b"{\\pict"), "picture"))


def _read_binary(kind: str, data: bytes, encoding: str | None) -> Extract:
    """Word saves RTF under its own suffix too."""
    if data.startswith(b"{\\rtf"):
        return _read_rtf(data, encoding)
    return Extract(_markdown(data, kind), gaps=["any comments, headers and pictures of this older format"])


_PACKAGES: dict[tuple[str, ...], Prepare] = {
    ("docx", "docm", "dotx"): open_xml.prepare_text,
    ("pptx", "pptm", "ppsx"): open_xml.prepare_slides,
    ("xlsx", "xlsm"): open_xml.prepare_sheets,
    ("odt",): open_document.prepare_text,
    ("odp",): open_document.prepare_slides,
    ("ods",): open_document.prepare_sheets,
    ("epub",): _prepare_epub,
}
READERS: dict[str, Callable[[bytes, str | None], Extract]] = {
    ".rtf": _read_rtf,
    ".doc": partial(_read_binary, "doc"),
    ".ppt": partial(_read_binary, "ppt"),
    **dict.fromkeys((".xls", ".xlsb"), partial(_read_binary, "xlsx")),
    **{f".{kind}": partial(_read_package, kinds[0], prepare) for kinds, prepare in _PACKAGES.items() for kind in kinds},
}

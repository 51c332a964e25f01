"""HTML, by html-to-markdown."""

from __future__ import annotations

import codecs
import html
import re
from email import message_from_bytes
from typing import cast

from ...storage.files import decode
from ...system.extras import require
from .allowance import Allowance
from .extract import Extract, counted

# Marks within a line would split its words and numbers, and a link's address is not what a reader sees.
_UNMARKED = ["a", "b", "strong", "i", "em", "u", "mark"]
_BACKSLASH = "\ufdd0"  # A noncharacter stands for the page's own, so that the converter's escapes can be told.
_ESCAPE = re.compile(r"\\(?!\|)")
_CDATA = re.compile(r"<!\[CDATA\[(.*?)\]\]>", re.DOTALL)
_CLOSES_ITSELF = re.compile(r"<(?!(?:br|hr|img)\b)(\w+)([^<>]*)/>")
_PICTURE = re.compile(r"<img\b", re.IGNORECASE)


def read(data: bytes, allowance: Allowance) -> Extract:
    text = _decoded(data, allowance)
    return markdown_of(_as_html(text) if text.lstrip().startswith("<?xml") else text)


def read_xhtml(data: bytes, allowance: Allowance) -> Extract:
    return markdown_of(_as_html(_decoded(data, allowance)))


def read_archive(data: bytes, allowance: Allowance) -> Extract:
    """A page and its frames in one file, as a browser saves them. It has the form of a message."""
    found = []
    for part in message_from_bytes(data.removeprefix(codecs.BOM_UTF8).lstrip()).walk():
        if part.get_content_subtype() in ("html", "xhtml+xml"):
            page = cast(bytes, part.get_payload(decode=True))
            found.append(markdown_of(_decoded(page, allowance, part.get_content_charset())))
    return Extract("\n\n".join(page.text for page in found), gaps=[gap for page in found for gap in page.gaps])


def markdown_of(page: str) -> Extract:
    """Tables keep their rows and columns, and code its lines."""
    converter = require("html_to_markdown", "documents")
    options = converter.ConversionOptions(
        extract_metadata=False,
        compact_tables=True,
        strip_tags=_UNMARKED,
        sup_symbol="^",
        sub_symbol="_",
        inline_data_media="alt_text_only",
        preprocessing=converter.PreprocessingOptions(enabled=False),  # It would drop forms and menus.
    )
    result = converter.convert(page.replace("\\", _BACKSLASH), options)
    gaps = [warning.message for warning in result.warnings] + counted(len(_PICTURE.findall(page)), "picture")
    return Extract(_ESCAPE.sub("", str(result.content)).replace(_BACKSLASH, "\\").strip(), gaps=gaps)


def _decoded(data: bytes, allowance: Allowance, charset: str | None = None) -> str:
    encodings = require("w3lib.encoding", "documents")
    declared = encodings.resolve_encoding(charset) if charset else encodings.html_body_declared_encoding(data)
    return decode(data, allowance.encoding, declared)


def _as_html(xml: str) -> str:
    """In HTML, <title/> would swallow the page, and CDATA is a comment."""
    return _CLOSES_ITSELF.sub(r"<\1\2></\1>", _CDATA.sub(lambda found: html.escape(found[1]), xml))

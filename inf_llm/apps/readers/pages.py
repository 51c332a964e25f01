"""HTML, by html-to-markdown."""

from __future__ import annotations

import html
import re

from ...storage.files import decode
from ...system.extras import require
from .extract import Extract, counted

# Marks within a line would split its words and numbers, and a link's address is not what a reader sees.
_UNMARKED = ["a", "b", "strong", "i", "em", "u", "mark"]
_CDATA = re.compile(r"<!\[CDATA\[(.*?)\]\]>", re.DOTALL)
_CLOSES_ITSELF = re.compile(r"<(?!(?:br|hr|img)\b)(\w+)([^<>]*)/>")
_PICTURE = re.compile(r"<img\b", re.IGNORECASE)


def read(data: bytes, encoding: str | None) -> Extract:
    text = _decoded(data, encoding)
    return markdown_of(_as_html(text) if text.lstrip().startswith("<?xml") else text)


def read_xhtml(data: bytes, encoding: str | None) -> Extract:
    return markdown_of(_as_html(_decoded(data, encoding)))


def markdown_of(page: str) -> Extract:
    """Tables keep their rows and columns, and code its lines."""
    converter = require("html_to_markdown", "documents")
    options = converter.ConversionOptions(
        extract_metadata=False,
        compact_tables=True,
        strip_tags=_UNMARKED,
        sup_symbol="^",
        inline_data_media="alt_text_only",
        preprocessing=converter.PreprocessingOptions(enabled=False),  # It would drop forms and menus.
    )
    result = converter.convert(page, options)
    gaps = [warning.message for warning in result.warnings] + counted(len(_PICTURE.findall(page)), "picture")
    return Extract(str(result.content).strip(), gaps=gaps)


def _decoded(data: bytes, encoding: str | None) -> str:
    return decode(data, encoding, require("w3lib.encoding", "documents").html_body_declared_encoding(data))


def _as_html(xml: str) -> str:
    """In HTML, <title/> would swallow the page, and CDATA is a comment."""
    return _CLOSES_ITSELF.sub(r"<\1\2></\1>", _CDATA.sub(lambda found: html.escape(found[1]), xml))

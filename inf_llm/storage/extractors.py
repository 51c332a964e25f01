"""The words of files that are not plain text. Each library is imported when it is needed."""

from __future__ import annotations

import email
import email.policy
import json
import logging
import posixpath
import re
import zipfile
from collections.abc import Callable
from io import BytesIO
from typing import Any
from urllib.parse import unquote

from ..system.extras import require
from .charsets import NotTextError, decode

logger = logging.getLogger("inf_llm")

_MAX_UNPACKED_BYTES = 2**29
# Marks within a line would split its words and numbers, and a link's address is not what a reader sees.
_UNMARKED = ["a", "b", "strong", "i", "em", "u", "mark"]
_OFFICE = "export it as PDF or text"
_REFUSED = {
    **dict.fromkeys((".doc", ".ppt", ".pptx", ".odt", ".odp", ".msg", ".pages"), _OFFICE),
    **dict.fromkeys((".xls", ".xlsx", ".ods"), "export it as CSV"),
}


def _pdf(data: bytes, name: str, encoding: str | None) -> str:
    """A form feed ends each page, and the values of a form follow their page's text."""
    texts, scans = [], []
    for number, page in enumerate(require("pypdf", "documents").PdfReader(BytesIO(data)).pages, 1):
        texts.append("\n".join([page.extract_text(), *_filled_fields(page)]).replace("\f", " "))
        if not texts[-1].strip() and (drawing := page.get_contents()) is not None and drawing.get_data().strip():
            scans.append(str(number))
    if scans and any(map(str.strip, texts)):
        logger.warning("%s: these pages have no text, and may need OCR: %s", name, ", ".join(scans))
    return "\n\f".join(texts).encode(errors="replace").decode()


def _filled_fields(page: Any) -> list[str]:
    fields = []
    for annotation in (each.get_object() for each in page.annotations or ()):
        value = annotation.get_inherited("/V")
        if annotation.get("/Subtype") == "/Widget" and isinstance(value, str | list) and value:
            label = annotation.get_inherited("/TU") or annotation.get_inherited("/T")
            fields.append(f"{label}: {', '.join(value) if isinstance(value, list) else value.removeprefix('/')}")
    return list(dict.fromkeys(fields))


def _page(data: bytes, name: str, encoding: str | None) -> str:
    """A byte order mark, or else the page's own declaration, names its encoding."""
    charsets = require("w3lib.encoding", "documents")
    declared = None if charsets.read_bom(data)[0] else charsets.html_body_declared_encoding(data)
    return _markdown(decode(data, name, encoding or declared), name)


def _docx(data: bytes, name: str, encoding: str | None) -> str:
    _archive(data)
    result = require("mammoth", "documents").convert_to_html(BytesIO(data), convert_image=lambda _: [])
    ignored = {found for each in result.messages for found in re.findall(r"was ignored: \S*?(\w+)$", each.message)}
    if ignored:
        kinds = {"equations" if element.startswith("oMath") else f"<{element}> elements" for element in ignored}
        logger.warning("%s: left out its %s", name, " and ".join(sorted(kinds)))
    return _markdown(result.value, name)


def _epub(data: bytes, name: str, encoding: str | None) -> str:
    """Its pages, in reading order."""
    archive = _archive(data)
    etree = require("lxml.etree", "documents")
    if "META-INF/rights.xml" in archive.namelist():
        raise ValueError("it is protected by DRM")
    path = etree.fromstring(archive.read("META-INF/container.xml")).find(".//{*}rootfile").get("full-path")
    package = etree.fromstring(archive.read(path))
    files = {item.get("id"): unquote(item.get("href")) for item in package.iterfind(".//{*}item")}
    order = dict.fromkeys(files[item.get("idref")] for item in package.iterfind(".//{*}itemref"))
    pages = (archive.read(posixpath.normpath(posixpath.join(posixpath.dirname(path), each))) for each in order)
    return "\n\n".join(filter(None, (_page(page, name, None) for page in pages)))


def _notebook(data: bytes, name: str, encoding: str | None) -> str:
    """Its cells, and those of their outputs that are text."""
    texts: list[str] = []
    for cell in json.loads(decode(data, name, encoding))["cells"]:
        outputs = (
            output.get("text") or output.get("data", {}).get("text/plain", "") for output in cell.get("outputs", ())
        )
        texts += map("".join, (cell["source"], *outputs))
    return "\n\n".join(filter(None, map(str.strip, texts)))


def _mail(data: bytes, name: str, encoding: str | None) -> str:
    message = email.message_from_bytes(data, policy=email.policy.default)
    lines = [f"{field}: {message[field]}" for field in ("From", "To", "Cc", "Date", "Subject") if message[field]]
    if attached := [part.get_filename() or part.get_content_type() for part in message.iter_attachments()]:
        logger.warning("%s: left out its attachments: %s", name, ", ".join(attached))
    body = message.get_body(("plain", "html"))
    text = "" if body is None else body.get_content()
    return "\n".join([*lines, "", _markdown(text, name) if body and body.get_content_subtype() == "html" else text])


def _rtf(data: bytes, name: str, encoding: str | None) -> str:
    text = require("striprtf.striprtf", "documents").rtf_to_text(decode(data, name, encoding))
    return str(text.encode("utf-16", "surrogatepass").decode("utf-16"))  # RTF writes an emoji as two halves.


def _markdown(html: str, name: str) -> str:
    """Tables keep their rows and columns, and code its lines.

    Converters that take all these formats at once would bring a program or a neural network with them.
    """
    converter = require("html_to_markdown", "documents")
    options = converter.ConversionOptions(
        extract_metadata=False,
        compact_tables=True,
        strip_tags=_UNMARKED,
        sup_symbol="^",
        inline_data_media="alt_text_only",
        preprocessing=converter.PreprocessingOptions(enabled=False),  # It would drop forms and menus.
    )
    result = converter.convert(html, options)
    for warning in result.warnings:
        logger.warning("%s: %s", name, warning.message)
    return str(result.content).strip()


def _archive(data: bytes) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(BytesIO(data))
    if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {_MAX_UNPACKED_BYTES:,} bytes")
    return archive


EXTRACTORS: dict[str, Callable[[bytes, str, str | None], str]] = {
    ".pdf": _pdf,
    ".docx": _docx,
    ".epub": _epub,
    ".ipynb": _notebook,
    ".eml": _mail,
    ".rtf": _rtf,
    **dict.fromkeys((".html", ".htm", ".xhtml"), _page),
}


def extract(kind: str, data: bytes, name: str, encoding: str | None) -> str:
    """`kind` is the file's suffix. What has no extractor is plain text."""
    if kind not in EXTRACTORS:
        try:
            return decode(data, name, encoding)
        except NotTextError as error:
            if kind in _REFUSED:
                raise NotTextError(f"{name}: {kind} files cannot be read; {_REFUSED[kind]}") from error
            raise
    try:
        return EXTRACTORS[kind](data, name, encoding)
    except (ModuleNotFoundError, MemoryError):
        raise
    except Exception as error:  # A damaged file can make these libraries raise nearly anything.
        raise ValueError(f"{name} cannot be read as a {kind[1:].upper()} file: {error}") from error

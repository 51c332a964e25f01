"""The words of files that are not plain text. Each library is imported when it is needed."""

from __future__ import annotations

import posixpath
import zipfile
from collections.abc import Callable
from io import BytesIO
from urllib.parse import unquote

from ..extras import require
from .charsets import decode

_MAX_UNPACKED_BYTES = 2**29


def _pdf(data: bytes, name: str, encoding: str | None) -> str:
    """A form feed ends each page."""
    pages = require("pypdf", "pdf").PdfReader(BytesIO(data)).pages
    return "\n\f".join(page.extract_text().replace("\f", " ") for page in pages).encode(errors="replace").decode()


def _page(data: bytes, name: str, encoding: str | None) -> str:
    return _words(decode(data, name, encoding))


def _docx(data: bytes, name: str, encoding: str | None) -> str:
    _archive(data)
    return _words(require("mammoth", "documents").convert_to_html(BytesIO(data), convert_image=lambda _: []).value)


def _epub(data: bytes, name: str, encoding: str | None) -> str:
    """Its pages, in reading order."""
    archive, etree = _archive(data), require("lxml.etree", "documents")
    if "META-INF/rights.xml" in archive.namelist():
        raise ValueError("it is protected by DRM")
    path = etree.fromstring(archive.read("META-INF/container.xml")).find(".//{*}rootfile").get("full-path")
    package = etree.fromstring(archive.read(path))
    files = {item.get("id"): unquote(item.get("href")) for item in package.iterfind(".//{*}item")}
    order = dict.fromkeys(files[item.get("idref")] for item in package.iterfind(".//{*}itemref"))
    pages = (archive.read(posixpath.normpath(posixpath.join(posixpath.dirname(path), each))) for each in order)
    return "\n\n".join(filter(None, (_page(page, name, None) for page in pages)))


def _words(html: str) -> str:
    return str(require("html_text", "documents").extract_text(html))


def _archive(data: bytes) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(BytesIO(data))
    if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {_MAX_UNPACKED_BYTES:,} bytes")
    return archive


EXTRACTORS: dict[str, Callable[[bytes, str, str | None], str]] = {
    ".pdf": _pdf,
    ".docx": _docx,
    ".epub": _epub,
    **dict.fromkeys((".html", ".htm", ".xhtml"), _page),
}


def extract(kind: str, data: bytes, name: str, encoding: str | None) -> str:
    try:
        return EXTRACTORS[kind](data, name, encoding)
    except (ModuleNotFoundError, MemoryError):
        raise
    except Exception as error:  # A damaged file can make these libraries raise nearly anything.
        raise ValueError(f"{name} cannot be read as a {kind[1:].upper()} file: {error}") from error

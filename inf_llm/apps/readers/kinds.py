"""Which reader a file gets."""

from __future__ import annotations

import gzip
import json
import re
from collections.abc import Callable
from io import BytesIO
from pathlib import PurePath

from ...storage.files import decode, read_stream
from . import mail, notebook, office, pages, pdf
from .extract import Extract

Reader = Callable[[bytes, str | None], Extract]  # It is given the encoding that the user has named.

MAX_BYTES = 2**28  # Of a file, and of what it holds if it is gzipped.
PDF_START = b"%PDF-"
_ESCAPED = re.compile(r"\\\\|(?:\\u(?!00[0-7]|202[89])[0-9a-fA-F]{4})+")


def _json(data: bytes, encoding: str | None) -> Extract:
    """Letters are often written as escapes, which no model reads. Its lines stay as they are."""

    def plain(found: re.Match[str]) -> str:
        return found[0] if found[0] == "\\\\" else json.loads(f'"{found[0]}"')

    return Extract(_ESCAPED.sub(plain, decode(data, encoding)))


def _mail(data: bytes, encoding: str | None) -> Extract:
    return mail.read_message(data, encoding, extract)


def _mailbox(data: bytes, encoding: str | None) -> Extract:
    return mail.read_mailbox(data, encoding, extract)


READERS: dict[str, Reader] = {
    ".pdf": pdf.read,
    ".ipynb": notebook.read,
    ".eml": _mail,
    ".mbox": _mailbox,
    ".xhtml": pages.read_xhtml,
    **dict.fromkeys((".html", ".htm"), pages.read),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), _json),
    **office.READERS,
}


def extract(name: str, data: bytes, encoding: str | None) -> Extract:
    """By the name's suffix. What has no reader is plain text."""
    kind = ".pdf" if data.startswith(PDF_START) else PurePath(name).suffix.lower()
    if kind not in (*READERS, ".gz"):
        return _mailbox(data, encoding) if mail.is_a_mailbox(data) else Extract(decode(data, encoding))
    try:
        if kind == ".gz":
            return extract(name[:-3], read_stream(gzip.GzipFile(fileobj=BytesIO(data)), "it", MAX_BYTES), encoding)
        found = READERS[kind](data, encoding)
    except (ModuleNotFoundError, MemoryError, UnicodeError):
        raise
    except Exception as error:  # A damaged file can make these libraries raise nearly anything.
        raise ValueError(f"it cannot be read as a {kind[1:].upper()} file: {error}") from error
    return Extract(found.text.encode(errors="replace").decode(), found.sections, found.gaps)

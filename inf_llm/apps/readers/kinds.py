"""Which reader a file gets."""

from __future__ import annotations

import gzip
import json
import re
from io import BytesIO
from pathlib import PurePath

from ...storage.files import decode, read_stream
from . import mail, notebook, office, pages, pdf
from .allowance import Allowance
from .extract import Extract, Reader

MAX_BYTES = 2**28  # Of a file, and of what it holds if it is gzipped.
PDF_START = b"%PDF-"
_ESCAPED = re.compile(r"\\\\|(?:\\u(?!00[0-7]|202[89])[0-9a-fA-F]{4})+")


def _json(data: bytes, allowance: Allowance) -> Extract:
    """Letters are often written as escapes, which no model reads. Its lines stay as they are."""

    def plain(found: re.Match[str]) -> str:
        return found[0] if found[0] == "\\\\" else json.loads(f'"{found[0]}"')

    return Extract(_ESCAPED.sub(plain, decode(data, allowance.encoding)))


def _gunzipped(data: bytes, allowance: Allowance) -> bytes:
    stream = gzip.GzipFile(fileobj=BytesIO(data))
    try:
        return read_stream(stream, "it", min(MAX_BYTES, max(allowance.bytes_left, 0)))
    finally:
        allowance.bytes_left -= stream.tell()


def _mail(data: bytes, allowance: Allowance) -> Extract:
    return mail.read_message(data, allowance, extract)


def _mailbox(data: bytes, allowance: Allowance) -> Extract:
    return mail.read_mailbox(data, allowance, extract)


READERS: dict[str, Reader] = {
    ".pdf": pdf.read,
    ".ipynb": notebook.read,
    ".eml": _mail,
    ".mbox": _mailbox,
    **dict.fromkeys((".mhtml", ".mht"), pages.read_archive),
    ".xhtml": pages.read_xhtml,
    **dict.fromkeys((".html", ".htm"), pages.read),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), _json),
    **office.READERS,
}


def extract(name: str, data: bytes, allowance: Allowance) -> Extract:
    """By the name's suffix. What has no reader is plain text."""
    kind = ".pdf" if data.startswith(PDF_START) else PurePath(name).suffix.lower()
    if kind in ("", ".mbx") and mail.is_a_mailbox(data):  # Mail programs give theirs no suffix.
        kind = ".mbox"
    if kind not in (*READERS, ".gz"):
        return Extract(decode(data, allowance.encoding))
    try:
        if kind == ".gz":
            return extract(name[:-3], _gunzipped(data, allowance), allowance)
        found = READERS[kind](data, allowance)
    except (ModuleNotFoundError, MemoryError, UnicodeError):
        raise
    except Exception as error:  # A damaged file can make these libraries raise nearly anything.
        raise ValueError(f"it cannot be read as a {kind[1:].upper()} file: {error}") from error
    return Extract(found.text.encode(errors="replace").decode(), found.sections, found.gaps)

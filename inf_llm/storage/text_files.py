"""Finds the files that a user names, and gets their text."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

from ..extras import require
from .charsets import NotTextError, decode
from .files import read_bytes

logger = logging.getLogger("inf_llm")

_MAX_FILE_BYTES = 2**28
_MAX_FILES = 10_000


@dataclass(frozen=True)
class TextFile:
    """`path` is None for standard input. In the text of a PDF, a form feed ends each page."""

    name: str
    path: Path | None
    text: str
    is_pdf: bool = False


def read_files(names: Sequence[str], encoding: str | None) -> list[TextFile]:
    """Files, folders, and "-" for standard input. In a folder, what is hidden or not text is passed over."""
    files: dict[Path | None, TextFile] = {}
    for name in names:
        path = Path(name).expanduser()
        if name == "-":
            found = [_parse("stdin", None, sys.stdin.buffer.read(_MAX_FILE_BYTES + 1), encoding)]
        elif path.is_dir():
            found = list(_read_folder(path, encoding))
            if not found:
                raise ValueError(f"{name} has no text files")
        else:
            found = [_read_file(path, encoding)]
        files |= {file.path: file for file in found}
    return list(files.values())


def _read_folder(folder: Path, encoding: str | None) -> Iterator[TextFile]:
    visible = (
        path for path in folder.rglob("*") if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    paths = sorted(path for path in visible if path.is_file())
    if len(paths) > _MAX_FILES:
        raise ValueError(f"{folder} has {len(paths):,} files, and the limit is {_MAX_FILES:,}")
    for path in paths:
        try:
            yield _read_file(path, encoding)
        except (ValueError, OSError, ModuleNotFoundError) as error:
            logger.warning("passing over %s: %s", path, error)


def _read_file(path: Path, encoding: str | None) -> TextFile:
    return _parse(str(path), path.resolve(), read_bytes(path, _MAX_FILE_BYTES), encoding)


def _parse(name: str, path: Path | None, data: bytes, encoding: str | None) -> TextFile:
    if len(data) > _MAX_FILE_BYTES:
        raise ValueError(f"{name} is larger than the limit of {_MAX_FILE_BYTES:,} bytes")
    is_pdf = data.startswith(b"%PDF-")
    text = _pdf_text(data, name) if is_pdf else decode(data, name, encoding)
    if not text.strip():
        raise NotTextError(f"{name} has no text" + ("; a scan needs OCR first" if is_pdf else ""))
    return TextFile(name, path, text, is_pdf)


def _pdf_text(data: bytes, name: str) -> str:
    pypdf = require("pypdf", "pdf")
    try:
        pages = [page.extract_text().replace("\f", " ") for page in pypdf.PdfReader(BytesIO(data)).pages]
    except Exception as error:  # A damaged PDF can make pypdf raise nearly anything.
        raise ValueError(f"{name} cannot be read as a PDF: {error}") from error
    return "\n\f".join(pages).encode(errors="replace").decode()

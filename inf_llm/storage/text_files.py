"""Finds the files that a user names, and gets their text."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from pathspec import GitIgnoreSpec

from .charsets import NotTextError, encoding_of
from .extractors import EXTRACTORS, extract
from .files import read_bytes, read_stream

logger = logging.getLogger("inf_llm")

MAX_TEXT_CHARS = 2**27
_MAX_BYTES = 2**28  # Of a file, and of a folder's plain text.
_MAX_FILES = 100_000
_SAMPLE = 2**12

_Rules = list[tuple[Path, GitIgnoreSpec]]


@dataclass(frozen=True)
class TextFile:
    """`path` is None for standard input. In the text of a PDF, a form feed ends each page.

    `stamp` changes when the file does.
    """

    name: str
    path: Path | None
    text: str
    is_pdf: bool = False
    stamp: str | None = None


def read_files(names: Sequence[str], encoding: str | None) -> list[TextFile]:
    """Files, folders, and "-" for standard input. In a folder, what is hidden, ignored or not text is passed over."""
    files: dict[Path | None, TextFile] = {}
    characters = 0
    for name in names:
        for file in _read(name, encoding):
            if file.path not in files:
                characters += len(file.text)
            files[file.path] = file
            if characters > MAX_TEXT_CHARS:
                raise ValueError(f"with {file.name}, the text passes the limit of {MAX_TEXT_CHARS:,} characters")
    return list(files.values())


def stamp_of(path: Path) -> str | None:
    """None for what is gone, or cannot be read twice."""
    if not os.path.isfile(path):  # noqa: PTH113 (raises nothing)
        return None
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}"


def _read(name: str, encoding: str | None) -> Iterator[TextFile]:
    path = Path(name).expanduser()
    if name == "-":
        yield _parse("stdin", None, read_stream(sys.stdin.buffer, "stdin", _MAX_BYTES), encoding)
    elif not path.is_dir():
        yield _read_file(path, encoding)
    else:
        count = 0
        for each in _readable_files(path):
            try:
                yield _read_file(each, encoding)
                count += 1
            except (ValueError, OSError, ModuleNotFoundError) as error:
                logger.warning("passing over %s: %s", each, error)
        if not count:
            raise ValueError(f"{name} has no text files")


def _readable_files(folder: Path) -> list[Path]:
    """Judged by their first bytes, so that too much text is refused before any is read."""
    above = folder.resolve().parents
    root = next((i for i, each in enumerate((folder.resolve(), *above)) if (each / ".git").exists()), 0)
    rules = [rule for each in reversed(above[:root]) for rule in _rules_in(each)]
    if _is_ignored(folder, rules):  # The user has asked for it by name.
        rules = []
    paths = sorted(islice(_walk(folder, rules), _MAX_FILES + 1))
    readable = []
    size = 0
    if len(paths) > _MAX_FILES:
        raise ValueError(f"{folder} has more than the limit of {_MAX_FILES:,} files")
    for path in paths:
        if path.suffix.lower() not in EXTRACTORS and os.access(path, os.R_OK):
            with path.open("rb") as file:
                sample = file.read(_SAMPLE)
            if not sample:  # As many an __init__.py is. Nothing is lost.
                continue
            if encoding_of(sample) is None and not sample.startswith(b"%PDF-"):
                logger.warning("passing over %s: it is not a text file", path)
                continue
            size += path.stat().st_size
            if size > _MAX_BYTES:
                raise ValueError(f"{folder} has more text than the limit of {_MAX_BYTES:,} bytes")
        readable.append(path)
    return readable


def _walk(folder: Path, rules: _Rules) -> Iterator[Path]:
    rules = rules + _rules_in(folder)
    if not os.access(folder, os.R_OK | os.X_OK):
        logger.warning("passing over %s: it cannot be read", folder)
        return
    for path in folder.iterdir():
        if path.name.startswith(".") or _is_ignored(path, rules):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _walk(path, rules)


def _rules_in(folder: Path) -> _Rules:
    file = folder / ".gitignore"
    lines = os.fsdecode(read_bytes(file, _MAX_BYTES)).removeprefix("\ufeff").splitlines() if file.is_file() else []
    return [(folder.resolve(), GitIgnoreSpec.from_lines(lines))] if lines else []


def _is_ignored(path: Path, rules: _Rules) -> bool:
    """The deepest file that has a rule for it decides."""
    for folder, spec in reversed(rules):
        name = os.path.relpath(path.absolute().parent.resolve() / path.name, folder)
        if path.is_dir():
            name += "/"
        if (is_ignored := spec.check_file(name).include) is not None:
            return is_ignored
    return False


def _read_file(path: Path, encoding: str | None) -> TextFile:
    stamp = stamp_of(path)  # First, so that a change during the read is noticed later.
    return replace(_parse(str(path), path.resolve(), read_bytes(path, _MAX_BYTES), encoding), stamp=stamp)


def _parse(name: str, path: Path | None, data: bytes, encoding: str | None) -> TextFile:
    kind = ".pdf" if data.startswith(b"%PDF-") else Path(name).suffix.lower()
    text = extract(kind, data, name, encoding)
    if not text or text.isspace():
        raise NotTextError(f"{name} has no text" + ("; a scan needs OCR first" if kind == ".pdf" else ""))
    return TextFile(name, path, text, kind == ".pdf")

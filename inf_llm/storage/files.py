"""The one way to read users' files, and the one way to write ours."""

from __future__ import annotations

import codecs
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedIOBase, BytesIO
from pathlib import Path
from typing import BinaryIO, NamedTuple

import psutil
import webencodings
from filelock import FileLock, Timeout

StrPath = str | os.PathLike[str]
MAX_FILE_BYTES = 2**31
_SAMPLE = 4096


class NotTextError(ValueError):
    pass


def decode(data: bytes, encoding: str | None = None, declared: str | None = None) -> str:
    """By its byte order mark, the `encoding` that the user names, the one that its format has `declared`, or as UTF-8.

    Nothing is guessed. Only where the user has named it may a byte that does not fit be lost.
    """
    name = encoding or declared or "utf-8"
    codec = webencodings.Encoding(name, codecs.lookup(name))
    try:
        text: str = webencodings.decode(data, codec, "replace" if encoding else "strict")[0]
    except UnicodeDecodeError as error:
        _require_text(data[:_SAMPLE].decode("latin-1"))
        line = data.count(b"\n", 0, error.start) + 1
        raise UnicodeError(f"line {line:,} is not valid {error.encoding.upper()}") from error
    _require_text(text[:_SAMPLE])
    return text


def _require_text(start: str) -> None:
    if start.count("\0") > 1:
        raise NotTextError("it is not a text file, or it is UTF-16 with no byte order mark")


def read_bytes(path: StrPath, limit: int = MAX_FILE_BYTES) -> bytes:
    if (size := Path(path).stat().st_size) > limit:
        raise ValueError(f"{path} has {size:,} bytes, and the limit is {limit:,}")
    with Path(path).open("rb") as file:
        return read_stream(file, str(path), limit)


def read_stream(stream: BinaryIO | BufferedIOBase, name: str, limit: int) -> bytes:
    """A pipe has no size to ask for."""
    data = BytesIO()
    while piece := stream.read(2**20):
        if data.tell() + len(piece) > limit:
            raise ValueError(f"{name} is larger than the limit of {limit:,} bytes")
        data.write(piece)
    return data.getvalue()


def read_text(path: StrPath, limit: int = MAX_FILE_BYTES) -> str:
    return text_of(read_bytes(path, limit), str(path))


def text_of(data: bytes, name: str) -> str:
    """For a file whose encoding no option names."""
    try:
        return decode(data)
    except ValueError as error:
        raise ValueError(f"{name}: {error}; save it as UTF-8") from error


@contextmanager
def replacing(path: StrPath, is_durable: bool = True) -> Iterator[Path]:
    """A temporary path to write to. It takes the place of `path` whole, or not at all.

    Unless it `is_durable`, a power cut may damage it, and we do not wait for the disk.
    """
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} exists and is not a plain file")
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name[:100]}."
    clear_leftovers(target.parent, re.escape(target.name[:100]))
    # A folder, since a library that is given the path may put temporary files of its own beside it.
    with tempfile.TemporaryDirectory(".tmp", f"{prefix}{os.getpid()}-", target.parent) as folder:
        temporary = Path(folder) / "new"
        yield temporary
        if is_durable:
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
        temporary.replace(target)


class Kept(NamedTuple):
    """A file of a cache, with the time of its last use."""

    path: Path
    size: int
    used: float


def kept_in(folder: Path, pattern: str) -> list[Kept]:
    """The one that was used last comes first."""
    found = []
    for path in folder.glob(pattern):
        with suppress(FileNotFoundError):  # Another process has removed it.
            status = path.stat()
            found.append(Kept(path, status.st_size, status.st_mtime))
    return sorted(found, key=lambda each: -each.used)


def clear_leftovers(folder: Path, names: str) -> None:
    """Of writers that were killed, for the files whose `names` match that pattern."""
    for path in folder.glob(".*.tmp"):
        if found := re.fullmatch(rf"\.{names}\." + r"(?:(\d{1,9})-\w+|[0-9a-f]{8})\.tmp", path.name):
            if not found[1]:
                path.unlink(missing_ok=True)
            elif not psutil.pid_exists(int(found[1])):
                shutil.rmtree(path, ignore_errors=True)


def write_text(path: StrPath, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(text.encode("utf-8", "backslashreplace"))


@contextmanager
def locked(path: Path, wait: bool = False) -> Iterator[None]:
    """Keep other processes away from `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f".{path.name}.lock"), timeout=-1 if wait else 0)
    try:
        lock.acquire()
    except Timeout as error:
        raise ValueError(f"another run is writing to {path}") from error
    try:
        yield
    finally:
        lock.release()


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "inf_llm"
    return Path(os.environ.get("INF_LLM_CACHE") or default).expanduser()

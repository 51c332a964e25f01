"""The one way to read users' files, and the one way to write ours."""

from __future__ import annotations

import codecs
import json
import logging
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

logger = logging.getLogger("inf_llm")

StrPath = str | os.PathLike[str]
MAX_FILE_BYTES = 2**31

_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LEGACY = ["gb18030", "big5", "cp932", "euc_jp", "euc_kr", "cp1251", "koi8_r", "cp1253", "cp1255", "cp1256", "cp1252"]
_HIGH_BYTE_PATTERNS = (
    rb"[\x80-\xff]+",
    rb"(?<![\x80-\xff])(?:[\x80-\xff]|(?<=[A-Za-z])[\x80-\xff]{2}|[\x80-\xff]{2}(?=[A-Za-z]))(?![\x80-\xff])",
    rb"(?:[\x80-\xff][\x40-\x7e]){4,}",  # Two-byte characters whose second byte looks like ASCII.
)


class NotTextError(ValueError):
    pass


def read_bytes(path: StrPath, limit: int = MAX_FILE_BYTES) -> bytes:
    if (size := Path(path).stat().st_size) > limit:
        raise ValueError(f"{path} has {size:,} bytes, and the limit is {limit:,}")
    return Path(path).read_bytes()


def read_text(path: StrPath, encoding: str | None = None, limit: int = MAX_FILE_BYTES) -> str:
    return decode(read_bytes(path, limit), str(path), encoding)


def decode(data: bytes, name: str, encoding: str | None = None) -> str:
    """Text in any ordinary encoding. A guess is announced."""
    try:
        return data.decode(encoding or _detect_encoding(data, name)).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{name}, line {line}: not valid {error.encoding}; save the file as UTF-8") from error
    except LookupError as error:
        raise ValueError(f"unknown encoding {encoding!r}") from error


def _detect_encoding(data: bytes, name: str) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    lenient = data.decode("utf-8", "ignore")
    invalid = len(data) - len(lenient.encode())
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if even + odd > (0 if invalid else 1 + len(data) // 100):  # More than a stray NUL in valid UTF-8.
        # UTF-16 without a mark has many zeros, on one side.
        if len(data) % 2 or min(even, odd) * 4 > max(even, odd) or max(even, odd) < max(len(data) // 100, 2):
            raise NotTextError(f"{name} is not a text file")
        return "utf-16-le" if odd > even else "utf-16-be"
    # Mostly valid multi-byte characters mean damaged UTF-8, which a guess would turn into nonsense.
    if invalid == 0 or len(lenient.encode()) - len(lenient) > 4 * invalid:
        return "utf-8"
    guess = _guess_legacy_encoding(data)
    logger.warning("%s is not UTF-8; reading it as %s", name, guess)
    return guess


def _guess_legacy_encoding(data: bytes) -> str:
    sample = b"\n".join(line for line in data.split(b"\n") if not line.isascii())[: 2**22]
    high, in_words, alternating = (sum(map(len, re.findall(pattern, sample))) for pattern in _HIGH_BYTE_PATTERNS)
    if in_words >= 0.7 * high and alternating <= 0.3 * high:
        return "cp1252"  # Accents and curly quotes stand alone or in pairs, among ASCII letters.
    if high < 64:  # Too little for statistics.
        return "gb18030" if "\ufffd" not in data.decode("gb18030", "replace") else "cp1252"
    from charset_normalizer import from_bytes

    best = from_bytes(sample.rpartition(b"\n")[0] or sample, cp_isolation=_LEGACY).best()
    return best.encoding if best else "utf-8"


@dataclass(frozen=True)
class Record:
    """One object of a file, or the `problem` that kept it from being one. `where` names the file and line."""

    where: str
    fields: dict[str, Any]
    problem: str | None = None


def parse_records(text: str, name: str) -> list[Record]:
    """JSON Lines, a JSON array, or objects spread over several lines."""
    lines = text.split("\n" if "\n" in text else "\r")  # Not splitlines(): U+2028 may stand inside a string.
    records = [_parse_line(line, f"{name}, line {i}") for i, line in enumerate(lines, 1) if line.strip()]
    if not records or records[0].problem is None:
        return records
    try:
        values = list(_json_values(text))
    except (ValueError, RecursionError) as error:
        if text.lstrip().startswith("[") and all(record.problem for record in records[:2]):
            raise ValueError(f"{name}: not a valid JSON array: {error}") from error
        return records
    if len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    return [_as_record(value, f"{name}, record {i}") for i, value in enumerate(values, 1)]


def require_valid(records: list[Record]) -> list[Record]:
    for record in records:
        if record.problem:
            raise ValueError(f"{record.where}: {record.problem}")
    return records


def read_json(path: StrPath) -> dict[str, Any]:
    text = read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: not valid JSON: {error}") from error
    return require_valid([_as_record(value, str(path))])[0].fields


def _parse_line(line: str, where: str) -> Record:
    try:
        return _as_record(json.loads(line), where)
    except (ValueError, RecursionError) as error:
        return Record(where, {}, f"not valid JSON ({getattr(error, 'msg', error)})")


def _as_record(value: Any, where: str) -> Record:
    return Record(where, value) if isinstance(value, dict) else Record(where, {}, "expected a JSON object")


def _json_values(text: str) -> Iterator[Any]:
    decoder, position, start = json.JSONDecoder(), 0, re.compile(r"\S")
    while found := start.search(text, position):
        value, position = decoder.raw_decode(text, found.start())
        yield value


def check_format(found: Any, kind: str, newest: int, path: StrPath) -> None:
    """`found` is the header of a stored file: {"format": kind, "version": n}."""
    if not isinstance(found, dict) or found.get("format") != kind or type(found.get("version")) is not int:
        raise ValueError(f"{path} is not an {kind} file")
    if not 1 <= found["version"] <= newest:
        raise ValueError(
            f"{path} has format version {found['version']}, and this release reads up to {newest}; upgrade inf_llm"
        )


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """A temporary path to write to. It takes the place of `path` whole, or not at all."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} exists and is not a plain file")
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.tmp")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: StrPath, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(_encode(text))


def write_json(path: StrPath, value: Any) -> None:
    write_text(path, json.dumps(value, ensure_ascii=False, indent=2) + "\n")


def json_line(fields: dict[str, Any], ascii_only: bool = False) -> str:
    """Characters that some readers take for line ends, or terminals for commands, are escaped."""
    line = json.dumps(fields, ensure_ascii=ascii_only)
    return re.sub("[\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda found: f"\\u{ord(found[0]):04x}", line) + "\n"


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")


class Journal:
    """A JSON Lines file that grows a record at a time and survives a kill. One process writes it at a time."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)

    def read(self) -> list[dict[str, Any]]:
        """The whole records. A last line that was cut short is left out."""
        return [record.fields for record in self._load()[0]]

    def append(self, fields: dict[str, Any]) -> None:
        with self.path.open("ab") as file:
            file.write(_encode(json_line(fields)))
            file.flush()
            os.fsync(file.fileno())

    def repair(self) -> None:
        """Make the file end with a whole line, ready for `append`."""
        records, is_clean = self._load()
        if not is_clean:
            write_text(self.path, "".join(json_line(record.fields) for record in records))

    def _load(self) -> tuple[list[Record], bool]:
        try:
            data = read_bytes(self.path)
        except FileNotFoundError:
            return [], False
        if data.startswith(tuple(mark for mark, _ in _MARKS)):  # Saved by an editor, and so not cut short.
            return require_valid(parse_records(decode(data, str(self.path)), str(self.path))), False
        whole, _, last = data.rpartition(b"\n")
        records = require_valid(parse_records(decode(whole, str(self.path)), str(self.path)))
        if last.strip():
            record = _parse_line(last.decode("utf-8", "replace"), f"{self.path}, last line")
            if not record.problem or not last.startswith(b"{"):
                records += require_valid([record])
        return records, not last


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

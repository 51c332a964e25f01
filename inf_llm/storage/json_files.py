"""JSON and JSON Lines, in and out."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .charsets import decode, has_byte_order_mark
from .files import StrPath, read_bytes, read_text, write_text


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


def write_json(path: StrPath, value: Any) -> None:
    write_text(path, json.dumps(value, ensure_ascii=False, indent=2) + "\n")


def json_line(fields: dict[str, Any], ascii_only: bool = False) -> str:
    """Characters that some readers take for line ends, or terminals for commands, are escaped."""
    line = json.dumps(fields, ensure_ascii=ascii_only)
    return re.sub("[\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda found: f"\\u{ord(found[0]):04x}", line) + "\n"


class Journal:
    """A JSON Lines file that grows a record at a time and survives a kill. One process writes it at a time."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)

    def read(self) -> list[dict[str, Any]]:
        """The whole records. A last line that was cut short is left out."""
        return [record.fields for record in self._load()[0]]

    def append(self, fields: dict[str, Any]) -> None:
        with self.path.open("ab") as file:
            file.write(json_line(fields).encode())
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
        if has_byte_order_mark(data):  # Saved by an editor, and so not cut short.
            return require_valid(parse_records(decode(data, str(self.path)), str(self.path))), False
        whole, _, last = data.rpartition(b"\n")
        records = require_valid(parse_records(decode(whole, str(self.path)), str(self.path)))
        if last.strip():
            record = _parse_line(last.decode("utf-8", "replace"), f"{self.path}, last line")
            if not record.problem or not last.startswith(b"{"):
                records += require_valid([record])
        return records, not last

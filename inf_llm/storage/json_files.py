"""JSON and JSON Lines, in and out."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .files import StrPath, read_bytes, read_text, text_of, write_text

Json = dict[str, Any]  # An object, whose fields are checked where they are used.

_VALUE_START = re.compile(r"\S")
_LINE_END = re.compile(r"\r\n?|\n")
_MAX_FAULTS = 1000


@dataclass(frozen=True)
class Record:
    """One object of a file, or the `problem` that kept it from being one. `where` names the file and line."""

    where: str
    fields: Json
    problem: str | None = None


def parse_records(text: str, name: str) -> list[Record]:
    """JSON values, one after another. A bad one spoils the rest of its line. A lone array stands for its items."""
    values: list[tuple[int, object]] = []
    decoder = json.JSONDecoder()
    position = 0
    line = 1
    faults = 0
    while found := _VALUE_START.search(text, position):
        try:
            value, end = decoder.raw_decode(text, found.start())
        except (ValueError, RecursionError) as error:
            value = error
            end = next((at.start() for at in _LINE_END.finditer(text, found.start())), len(text))
            if (faults := faults + 1) > _MAX_FAULTS:
                raise ValueError(f"{name} has more than {_MAX_FAULTS} lines that are not valid JSON") from error
            if not values and found[0] == "[" and text[found.end() :].lstrip().startswith("{"):
                raise ValueError(f"{name}: not a valid JSON array: {error}") from error
        line += len(_LINE_END.findall(text, position, found.start()))
        values.append((line, value))
        line = line + len(_LINE_END.findall(text, found.start(), end))
        position = end
    if len(values) == 1 and isinstance(items := values[0][1], list):
        return [_as_record(item, f"{name}, record {i}") for i, item in enumerate(items, 1)]
    return [_as_record(value, f"{name}, line {line}") for line, value in values]


def require_valid(records: list[Record]) -> list[Record]:
    for record in records:
        if record.problem:
            raise ValueError(f"{record.where}: {record.problem}")
    return records


def read_json(path: StrPath) -> Json:
    text = read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: not valid JSON: {error}") from error
    return require_valid([_as_record(value, str(path))])[0].fields


def _as_record(value: object, where: str) -> Record:
    if isinstance(value, Exception):
        return Record(where, {}, f"not valid JSON ({getattr(value, 'msg', value)})")
    return Record(where, value) if isinstance(value, dict) else Record(where, {}, "expected a JSON object")


def write_json(path: StrPath, value: object) -> None:
    write_text(path, json.dumps(value, ensure_ascii=False, indent=2) + "\n")


def json_line(fields: Json, ascii_only: bool = False) -> str:
    """Characters that some readers take for line ends, or terminals for commands, are escaped."""
    line = json.dumps(fields, ensure_ascii=ascii_only)
    return re.sub("[\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda found: f"\\u{ord(found[0]):04x}", line) + "\n"


class Journal:
    """A JSON Lines file that grows a record at a time and survives a kill. One process writes it at a time."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)

    def read(self) -> list[Json]:
        """The whole records. A last line that was cut short is left out."""
        return [record.fields for record in self._load()[0]]

    def append(self, fields: Json) -> None:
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
        if b"\0" in data[:4]:  # Saved as UTF-16 by an editor, and so not cut short.
            return require_valid(parse_records(text_of(data, str(self.path)), str(self.path))), False
        whole, _, last = data.rpartition(b"\n")
        records = require_valid(parse_records(text_of(whole, str(self.path)), str(self.path)))
        rest = parse_records(last.decode("utf-8-sig", "replace"), f"the end of {self.path}")
        is_cut = last.startswith(b"{") and any(record.problem for record in rest)
        return records + ([] if is_cut else require_valid(rest)), not last

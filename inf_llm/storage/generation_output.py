"""The output of `inf-llm generate`: a line for each record, a note of the run beside it, and shards while it runs."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .files import locked, write_text
from .formats import GENERATION_RUN
from .json_files import Journal, json_line, read_json, write_json
from .run_folder import merged_config, require_same_run
from .shard import Shard

Line = dict[str, Any]


class GenerationOutput:
    """Lines that cannot be appended, because they come from one of several processes or replace one, go to a shard."""

    def __init__(self, path: Path, shard: Shard) -> None:
        self.path, self._is_alone = path, shard.count == 1
        self._note = path.with_name(f".{path.name}.run.json")
        self._shard = Journal(self._shard_path(str(shard.number)))
        self._length = 0

    def config(self) -> Mapping[str, Any] | None:
        """None for an output with no lines. One with no note was made before passages were read again."""
        if not self.lines():
            return None
        if not self._note.exists():
            return {"attention": {}}
        GENERATION_RUN.check(note := read_json(self._note), self._note)
        if not isinstance(note.get("config"), dict):
            raise ValueError(f"{self._note} is damaged")
        return dict(note["config"])

    def claim(self, config: Mapping[str, Any]) -> None:
        with locked(self._note, wait=True):
            require_same_run(stored := self.config() or {}, config, self.path, "--output")
            write_json(self._note, {**GENERATION_RUN.header, "config": merged_config(stored, config)})
            for journal in [Journal(self.path)] * self._is_alone + [self._shard] * self._shard.path.exists():
                journal.repair()

    def lines(self) -> dict[int, Line]:
        """By record. Shards are read first: a merge writes the output before it removes them."""
        later = [entry for shard in self._shards() for entry in Journal(shard).read()]
        lines = dict(enumerate(Journal(self.path).read()))
        self._length = len(lines)
        for entry in later:
            if type(entry.get("index")) is not int or not isinstance(entry.get("line"), dict):
                raise ValueError(f"a shard of {self.path} is damaged")
            if has_failed(lines.get(entry["index"])):
                lines[entry["index"]] = entry["line"]
        return lines

    def add(self, index: int, line: Line) -> None:
        if self._is_alone and index == self._length:
            Journal(self.path).append(line)
            self._length += 1
        else:
            with locked(self._note, wait=True):
                self._shard.append({"index": index, "line": line})

    def merge(self, count: int) -> list[Line] | None:
        """All lines, in order and now in the output; None while some are missing."""
        with locked(self._note, wait=True):
            lines = self.lines()
            if len(lines) < count:
                return None
            ordered = [lines[index] for index in range(count)]
            if shards := self._shards():
                write_text(self.path, "".join(map(json_line, ordered)))
            for shard in shards:
                shard.unlink()
        return ordered

    def _shard_path(self, rank: str) -> Path:
        return self.path.with_name(f".{self.path.name}.shard-{rank}")

    def _shards(self) -> list[Path]:
        start = self._shard_path("").name
        return sorted(path for path in self.path.parent.glob(".*") if path.name.startswith(start))


def has_failed(line: Line | None) -> bool:
    """Or is missing."""
    return line is None or line.get("finish_reason") == "error"

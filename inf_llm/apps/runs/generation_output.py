"""The output of `inf-llm generate`: a line for each record, a note of the run beside it, and shards while it runs."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from ...storage.files import locked
from ...storage.formats import GENERATION_RUN
from ...storage.json_files import Journal, Json, read_json, write_json
from ...storage.run_settings import StoredSettings
from .results import Results
from .shard import Shard


class GenerationOutput(Results):
    """A line of the main file is known by its place. One that cannot be appended there goes to the shard's file."""

    def __init__(self, path: Path, shard: Shard) -> None:
        self._note = path.with_name(f".{path.name}.run.json")
        self._shard_prefix = f".{path.name}.shard-"
        self._length = 0  # Of the main file.
        super().__init__(path, shard, self._note)

    def settings(self) -> StoredSettings:
        return StoredSettings(self._stored_fields(), self.path, "--output")

    def claim(self, config: Json) -> None:
        with locked(self._note, wait=True):
            stored = self.settings()
            stored.require_same(config)
            write_json(self._note, {**GENERATION_RUN.header, "config": stored.merged_with(config)})
            self.repair()
            self._length = len(Journal(self.path).read())

    def add(self, index: int, line: Json) -> None:
        if self._shard.count == 1 and index == self._length:
            Journal(self.path).append(line)
            self._length += 1
            return
        with locked(self._note, wait=True):
            Journal(self._own_file()).append({"index": index, "line": line})

    @staticmethod
    def has_failed(line: Json) -> bool:
        return line.get("finish_reason") == "error"

    def _stored_fields(self) -> Json:
        if not self.lines():
            return {}
        if not self._note.exists():  # The first release wrote none.
            return {"attention": {}}
        note = read_json(self._note)
        GENERATION_RUN.check(note, self._note)
        if not isinstance(note.get("config"), dict):
            raise ValueError(f"{self._note} is damaged")
        return dict(note["config"])

    def _entries(self, path: Path) -> Iterator[tuple[int, Json]]:
        if path == self.path:
            yield from enumerate(Journal(path).read())
            return
        for entry in Journal(path).read():
            if type(entry.get("index")) is not int or not isinstance(entry.get("line"), dict):
                raise ValueError(f"a shard of {self.path} is damaged")
            yield entry["index"], entry["line"]

    def _own_file(self) -> Path:
        return self.path.with_name(f"{self._shard_prefix}{self._shard.number}")

    def _shard_files(self) -> list[Path]:
        return sorted(path for path in self.path.parent.glob(".*") if path.name.startswith(self._shard_prefix))

"""The folder of one evaluation run: a manifest, a file of predictions for each task, and shards while it runs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...storage.files import locked
from ...storage.formats import EVALUATION_RUN
from ...storage.json_files import Journal, Json, read_json, write_json
from ...storage.run_settings import StoredSettings
from .results import Results
from .shard import WHOLE, Shard


class Predictions(Results):
    """Each line has its record's `index`."""

    def add(self, index: int, line: Json) -> None:
        path = self.path if self._shard.count == 1 else self._own_file()
        path.parent.mkdir(exist_ok=True)
        Journal(path).append(line)

    @staticmethod
    def has_failed(line: Json) -> bool:
        return bool(line.get("error"))

    def _entries(self, path: Path) -> Iterator[tuple[int, Json]]:
        for line in Journal(path).read():
            if type(line.get("index")) is not int:
                raise ValueError(f"{path} has a line with no `index`")
            yield line["index"], line

    def _own_file(self) -> Path:
        return self.path.parent / "shards" / f"{self.path.stem}.{self._shard.number}.jsonl"

    def _shard_files(self) -> list[Path]:
        files = self._own_file().parent.glob("*.jsonl")
        return sorted(path for path in files if path.name.split(".")[0] == self.path.stem)


class RunFolder:
    def __init__(self, path: Path, shard: Shard = WHOLE) -> None:
        self.path = path
        self._shard = shard
        self._manifest_path = path / "manifest.json"

    def manifest(self) -> Json | None:
        """None for a folder of another harness."""
        if not self._manifest_path.exists():
            return None
        manifest = read_json(self._manifest_path)
        EVALUATION_RUN.check(manifest, self._manifest_path)
        tasks = manifest.get("tasks")
        is_whole = isinstance(manifest.get("config"), dict) and isinstance(manifest.get("processes"), list)
        if not (is_whole and isinstance(tasks, dict) and all(map(_is_task, tasks.values()))):
            raise ValueError(f"{self._manifest_path} is damaged")
        return manifest

    def settings(self) -> StoredSettings:
        manifest = self.manifest()
        return StoredSettings(manifest["config"] if manifest else {}, self.path, "--out")

    def tasks(self) -> Json:
        manifest = self.manifest()
        return manifest["tasks"] if manifest else {}

    def claim(self, config: Json, tasks: Json) -> None:
        """Start a run here, or go on with one that has the same settings and data. More tasks may be added."""
        with locked(self._manifest_path, wait=True):
            stored = self.settings()
            manifest = self.manifest() or {**EVALUATION_RUN.header, "config": {}, "tasks": {}, "processes": []}
            for name in tasks.keys() - manifest["tasks"]:
                if (path := self.predictions(name).path).exists():
                    raise ValueError(f"{path} is not from this run; choose another --out")
            with_tasks = replace(stored, fields=stored.fields | {"tasks": manifest["tasks"]})
            with_tasks.require_same(config | {"tasks": tasks})
            manifest["config"] = stored.merged_with(config)
            manifest["tasks"] |= tasks
            write_json(self._manifest_path, manifest)

    def record_process(self, process: Json) -> None:
        """Add or update the entry of one process: its versions, time and peak memory."""
        with locked(self._manifest_path, wait=True):
            manifest = read_json(self._manifest_path)
            same = (process["started"], process["rank"])
            others = [entry for entry in manifest["processes"] if (entry["started"], entry["rank"]) != same]
            write_json(self._manifest_path, manifest | {"processes": [*others, process]})

    def predictions(self, task: str) -> Predictions:
        return Predictions(self.path / f"{task}.jsonl", self._shard, self._manifest_path)


def _is_task(entry: object) -> bool:
    types = {"metric": str, "suite": str, "prompts": str, "samples": int, "first_line": bool}
    return isinstance(entry, dict) and all(type(entry.get(name)) is kind for name, kind in types.items())

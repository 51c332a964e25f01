"""The folder of one evaluation run: a manifest, a file of predictions for each task, and shards while it runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .files import locked, write_text
from .formats import EVALUATION_RUN
from .json_files import Journal, json_line, read_json, write_json
from .shard import Shard

_BEFORE_REREADING = {"reread": 0, "memory": "full"}  # What a run that names neither was made with.
_SEARCH = 2  # Goes up when passages are found or read in another way.


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._manifest_path = path / "manifest.json"

    def manifest(self) -> dict[str, Any] | None:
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

    def claim(self, config: Mapping[str, Any], tasks: Mapping[str, Any]) -> None:
        """Start a run here, or go on with one that has the same settings and data. More tasks may be added."""
        with locked(self._manifest_path, wait=True):
            manifest = self.manifest() or {
                **EVALUATION_RUN.header,
                "config": config,
                "tasks": {},
                "processes": [],
            }
            for name in tasks.keys() - manifest["tasks"]:
                if self.task_path(name).exists():
                    raise ValueError(f"{self.task_path(name)} is not from this run; choose another --out")
            stored = manifest["config"] | {"tasks": manifest["tasks"]}
            require_same_run(stored, {**config, "tasks": tasks}, self.path, "--out")
            manifest |= {"config": merged_config(manifest["config"], config), "tasks": {**manifest["tasks"], **tasks}}
            write_json(self._manifest_path, manifest)

    def record_process(self, process: Mapping[str, Any]) -> None:
        """Add or update the entry of one process: its versions, time and peak memory."""
        with locked(self._manifest_path, wait=True):
            manifest = read_json(self._manifest_path)
            same = (process["started"], process["rank"])
            others = [entry for entry in manifest["processes"] if (entry["started"], entry["rank"]) != same]
            write_json(self._manifest_path, manifest | {"processes": [*others, process]})

    def task_path(self, task: str) -> Path:
        return self.path / f"{task}.jsonl"

    def journal(self, task: str, shard: Shard) -> Journal:
        if shard.count == 1:
            return Journal(self.task_path(task))
        return Journal(self.path / "shards" / f"{task}.{shard.number}.jsonl")

    def predictions(self, task: str) -> dict[int, dict[str, Any]]:
        """By index, from the task's file and all shards. A record that was tried again counts once."""
        found: dict[int, dict[str, Any]] = {}
        # Shards first: a merge in another process writes the task's file before it removes them.
        for path in [*self._shards(task), self.task_path(task)]:
            for line in Journal(path).read():
                if type(line.get("index")) is not int:
                    raise ValueError(f"{path} has a line with no `index`")
                if line["index"] not in found or found[line["index"]].get("error"):
                    found[line["index"]] = line
        return dict(sorted(found.items()))

    def merge(self, task: str, samples: int) -> bool:
        """If every record has a prediction, put them in order in the task's file. Returns whether so."""
        with locked(self._manifest_path, wait=True):
            lines = self.predictions(task)
            if len(lines) < samples:
                return False
            write_text(self.task_path(task), "".join(map(json_line, lines.values())))
            for shard in self._shards(task):
                shard.unlink()
        return True

    def _shards(self, task: str) -> list[Path]:
        return sorted(path for path in (self.path / "shards").glob("*.jsonl") if path.name.split(".")[0] == task)


def require_same_run(stored: Mapping[str, Any], config: Mapping[str, Any], path: Path, flag: str) -> None:
    """Truncation may be turned on: it changes only the records that failed for want of it."""
    stored = {name: value for name, value in stored.items() if (name, value) != ("truncation", None)}
    if "dtype" in stored:
        stored.setdefault("quantization", None)
    if isinstance(stored.get("attention"), dict):
        stored["attention"] = _BEFORE_REREADING | stored["attention"]
    if differences := list(_differences(stored, config, "")):
        raise ValueError(f"{path} holds a different run: {'; '.join(differences)}. Choose another {flag}")


def search_version(stored: Mapping[str, Any] | None, has_searched: Callable[[], bool]) -> dict[str, int]:
    """For a run's config. One that began before this release, but has found no passages yet, can go on under it."""
    if not stored or "search" in stored:
        return {"search": stored["search"] if stored else _SEARCH}
    attention = stored.get("attention")
    may_search = stored.get("method", "attention") != "attention" or (
        isinstance(attention, dict) and attention.get("reread")
    )
    return {"search": 1 if may_search and has_searched() else _SEARCH}


def require_same_search(config: Mapping[str, Any], path: Path, flag: str) -> None:
    """Before a run gets more results."""
    if config["search"] != _SEARCH:
        raise ValueError(
            f"{path} was begun by a release that found passages in another way, and one run must not mix two methods. "
            f"Its results stand; choose another {flag} to run it again"
        )


def merged_config(stored: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """What a run began with stands, and what it did not record is added."""
    merged = {**config, **stored} | {"truncation": config.get("truncation")}
    if isinstance(stored.get("attention"), dict) and "reread" not in stored["attention"]:
        merged["attention"] = {name: x for name, x in config["attention"].items() if name not in _BEFORE_REREADING}
    return merged


def _is_task(entry: Any) -> bool:
    types = {"metric": str, "suite": str, "prompts": str, "samples": int, "first_line": bool}
    return isinstance(entry, dict) and all(type(entry.get(name)) is kind for name, kind in types.items())


def _differences(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str) -> Iterator[str]:
    """A setting that only one side knows came with another release, and is not held against the run."""
    for name in sorted(old.keys() & new.keys()):
        if isinstance(old[name], dict) and isinstance(new[name], dict) and name != "chat_template_kwargs":
            yield from _differences(old[name], new[name], f"{prefix}{name}.".removeprefix("tasks."))
        elif old[name] != new[name]:
            yield f"{prefix}{name} was {old[name]!r:.60} and is now {new[name]!r:.60}"

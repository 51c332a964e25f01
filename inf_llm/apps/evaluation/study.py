"""A study's YAML file: the arms to compare, their tasks, and how to present them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...run_config import RUN_KEYS, load_run_config, read_yaml
from ...settings.checks import reject_unknown, require_count
from ...storage.json_files import Json
from .plan import Arm, Choices, task_names
from .plugins import Plugin, with_plugins

# These may stand at the top, for all tasks or arms, and under one.
_TASK_KEYS: dict[str, type] = {
    "data": str,
    "e": bool,
    "limit": int,
    "prompts": str,
    "template": str,
    "metric": str,
    "fields": dict,
    "max_new_tokens": int,
    "no_chat": bool,
    "lengths": list,
    "haystack": str,
    "seed": int,
    "questions": int,
}
_ARM_KEYS: dict[str, type] = {"config": str, "method": str, "max_source_chars": int, **dict.fromkeys(RUN_KEYS, object)}
_TOP_KEYS: dict[str, type] = {
    "arms": dict,
    "tasks": object,
    "baseline": str,
    "out": str,
    "plugins": list,
    "batch_size": int,
    "group_by": str,
}
_KINDS = {str: "text", bool: "true or false", int: "a whole number", dict: "a mapping", list: "a list"}
_FOLDER_NAME = re.compile(r"\w[\w.,=+-]*")


@dataclass(frozen=True)
class Study:
    """Making it runs no code of the user's, and reads no other file."""

    path: Path
    top: Json
    arm_entries: Mapping[str, Json]
    task_entries: Mapping[str, Json]

    @classmethod
    def read(cls, path: Path, overrides: Sequence[str] = ()) -> Study:
        top = _checked(read_yaml(path, overrides), _TOP_KEYS | _TASK_KEYS | _ARM_KEYS, str(path))
        arms = _entries(top.get("arms"), _ARM_KEYS, f"{path}: arms")
        tasks = _entries(top.get("tasks"), _TASK_KEYS, f"{path}: tasks")
        for name in arms:
            if not _FOLDER_NAME.fullmatch(name):
                raise ValueError(f"{path}: {name!r} cannot name a folder; give the arm a plain name, and this `label`")
        if len({name.casefold() for name in arms}) < len(arms):
            raise ValueError(f"{path}: two arms' names differ only in case, so they might share a folder")
        study = cls(path, top, arms, tasks)
        reject_unknown([study.baseline], arms, "arm")
        require_count("batch_size", study.batch_size, 1)
        return study

    @property
    def out(self) -> Path:
        return Path(self.top.get("out", f"runs/{self.path.stem}"))

    @property
    def baseline(self) -> str:
        return str(self.top.get("baseline", next(iter(self.arm_entries))))

    @property
    def batch_size(self) -> int:
        return int(self.top.get("batch_size", 1))

    @property
    def group_by(self) -> str | None:
        return self.top.get("group_by")

    @property
    def plugins(self) -> list[str]:
        return [self._beside(str(name)) for name in self.top.get("plugins", ())]

    @property
    def labels(self) -> dict[str, str]:
        entries = [*self.task_entries.items(), *self.arm_entries.items()]
        return {name: entry["label"] for name, entry in entries if "label" in entry}

    @property
    def task_names(self) -> list[str]:
        """With a suite's tasks in its place."""
        return [task for choices in self.choices() for task in task_names(choices)]

    def arms(self, plugins: Sequence[Plugin]) -> dict[str, Arm]:
        arms = {}
        for name, entry in self.arm_entries.items():
            try:
                arms[name] = self._arm(entry, plugins)
            except ValueError as error:
                raise ValueError(f"{self.path}: arm {name}: {error}") from error
        return arms

    def choices(self) -> list[Choices]:
        return [self._choices(name, entry) for name, entry in self.task_entries.items()]

    def _arm(self, entry: Json, plugins: Sequence[Plugin]) -> Arm:
        own = self.top | entry
        layers = [{key: each[key] for key in RUN_KEYS if key in each} for each in (self.top, entry)]
        run = load_run_config(self._beside(own["config"]) if "config" in own else None, layers=layers)
        arm = Arm(with_plugins(run, plugins), own.get("method", "attention"), own.get("max_source_chars"))
        if arm.method == "attention" and "max_source_chars" in entry:
            raise ValueError("max_source_chars needs the method document or bm25")
        return arm

    def _choices(self, name: str, entry: Json) -> Choices:
        given = {key: value for key, value in (self.top | entry).items() if key in _TASK_KEYS}
        for key in given.keys() & {"prompts", "template"}:
            given[key] = given[key] if "{" in given[key] else self._beside(given[key])
        for key in given.keys() & {"data", "haystack"}:
            given[key] = Path(self._beside(given[key]))
        return Choices(tasks=[name], **given)

    def _beside(self, name: str) -> str:
        """A file is looked for beside the study first."""
        return str(self.path.parent / name) if (self.path.parent / name).exists() else name


def _entries(section: object, keys: Mapping[str, type], where: str) -> dict[str, Json]:
    if isinstance(section, list) and all(isinstance(name, str) for name in section):
        section = dict.fromkeys(section)
    if not (isinstance(section, dict) and section):
        raise ValueError(f"{where} must name at least one, each with its settings under it")
    return {
        str(name): _checked({} if entry is None else entry, {**keys, "label": str}, f"{where}: {name}")
        for name, entry in section.items()
    }


def _checked(entry: object, keys: Mapping[str, type], where: str) -> Json:
    if not isinstance(entry, dict):
        raise ValueError(f"{where} must be a mapping")
    try:
        reject_unknown(entry, keys, "key")
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
    # In a run's settings, null takes back what a config has set.
    given = {key: value for key, value in entry.items() if value is not None or key in RUN_KEYS}
    for key, value in given.items():
        if keys[key] not in (object, type(value)):
            raise ValueError(f"{where}: {key} must be {_KINDS[keys[key]]}, not {value!r}")
    return given

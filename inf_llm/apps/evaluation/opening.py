"""One record of a run, made again from what the run's manifest says."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ...run_config import RunConfig
from ...settings.checks import reject_unknown
from ...storage.json_files import Json
from ..runs.run_folder import RunFolder
from .haystacks import TokenCounter
from .plan import Arm, Assignment, Choices, assign, choose_tasks


def recipe_of(arm: Arm, assignments: list[Assignment]) -> Json:
    """For the manifest. Prompts are too long to store, so it says how they were made."""
    choices = {work.task.name: asdict(work.choices) for work in assignments}
    for own in choices.values():
        own |= {name: own[name] and str(own[name]) for name in ("data", "haystack")}
    return {"arm": asdict(arm), "choices": choices}


@dataclass(frozen=True)
class Opened:
    """`lines` has the record's prediction in each arm that has one."""

    task: str
    index: int
    folders: Mapping[str, RunFolder]
    lines: Mapping[str, Json]

    @classmethod
    def at(cls, path: Path, task: str | None, number: int) -> Opened:
        """`path` is a run, or the folder of a study's arms. Records count from 1."""
        manifests = [*path.glob("manifest.json")] or sorted(path.glob("*/manifest.json"))
        folders = {manifest.parent.resolve().name: RunFolder(manifest.parent) for manifest in manifests}
        tasks = list(dict.fromkeys(name for folder in folders.values() for name in folder.tasks()))
        if task is None and len(tasks) != 1:
            raise ValueError(f"name one of the run's tasks with --task: {', '.join(tasks)}")
        task = task or tasks[0]
        reject_unknown([task], tasks, "task")
        found = {name: folder.predictions(task).lines().get(number - 1) for name, folder in folders.items()}
        lines = {name: line for name, line in found.items() if line and "pred" in line}
        if not lines:
            raise ValueError(f"no arm has a prediction for record {number} of {task}")
        return cls(task, number - 1, folders, lines)

    def arm(self, name: str) -> Arm:
        fields = self._recipe(name)["arm"]
        return Arm(**fields | {"run": RunConfig(**fields["run"])})

    def work(self, name: str, count_tokens: TokenCounter) -> Assignment:
        fields = self._recipe(name)["choices"][self.task]
        paths = {key: Path(fields[key]) for key in ("data", "haystack") if fields[key]}
        choices = replace(Choices(**fields | paths), tasks=[self.task])
        work = assign(choose_tasks(choices)[0], choices, count_tokens)
        if work.describe()["data_sha256"] != self.folders[name].tasks()[self.task]["data_sha256"]:
            raise ValueError(f"the records of {self.task} have changed since the run")
        return work

    def _recipe(self, name: str) -> Json:
        manifest = self.folders[name].manifest() or {}
        recipes = (process.get("recipe") for process in reversed(manifest["processes"]))
        recipe: Json | None = next((each for each in recipes if each and self.task in each["choices"]), None)
        if recipe is None:
            raise ValueError(f"{name} was run by an earlier release, which did not record how its prompts were made")
        return recipe

"""Scores from prediction files, ours or the official harnesses'. Loads no model."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from ..config import reject_unknown
from ..document.limits import MAX_SOURCE_CHARS
from ..storage.files import read_text
from ..storage.json_files import Record, parse_records, require_valid, write_json
from ..storage.run_folder import RunFolder
from .samples import as_length
from .tasks import METRICS, TASKS, Task, as_answers

_E_BUCKETS = {"0-4k": (0, 4000), "4-8k": (4000, 8000), "8k+": (8000, math.inf)}
_V2_GROUPS = {"easy": "difficulty", "hard": "difficulty", "short": "length", "medium": "length", "long": "length"}


class Cost(NamedTuple):
    """`seconds` are of one task, summed over the processes. The memory is the most that one held, on a GPU if any."""

    budget: int | None = None
    seconds: float | None = None
    peak_gib: float | None = None


@dataclass(frozen=True)
class Graded:
    """One task of one run. `scores` are 0..1, or for perplexity the mean negative log-likelihood."""

    task: Task
    lines: list[dict[str, Any]]
    scores: list[float]
    expected: int
    prompts: str
    e_split: bool
    cost: Cost = field(default_factory=Cost)
    config: Mapping[str, Any] = field(default_factory=dict)
    data: str | None = None  # Its hash.

    @property
    def score(self) -> float | None:
        return self._mean(self.scores)

    @property
    def groups(self) -> dict[str, float | None]:
        """LongBench-E's length buckets, or LongBench v2's groups."""
        if self.e_split:
            return {
                name: self._mean(
                    [score for length, score in zip(self._lengths(), self.scores, strict=True) if low <= length < high]
                )
                for name, (low, high) in _E_BUCKETS.items()
            }
        if self.task.suite == "longbench_v2":
            pairs = list(zip(self.lines, self.scores, strict=True))
            return {
                name: self._mean([s for line, s in pairs if line.get(key) == name]) for name, key in _V2_GROUPS.items()
            }
        return {}

    def count(self, flag: str) -> int:
        return sum(bool(line.get(flag)) for line in self.lines)

    def _lengths(self) -> list[int]:
        return [as_length(line.get("length")) for line in self.lines]

    def _mean(self, scores: Sequence[float]) -> float | None:
        if not scores:
            return None
        return round(math.exp(min(fmean(scores), 700)) if self.task.metric == "perplexity" else 100 * fmean(scores), 2)


def grade(path: Path, e_split: bool = False, metric: str | None = None) -> dict[str, Graded]:
    if not path.is_dir():
        raise NotADirectoryError(f"{path} is not a folder")
    folder, results = RunFolder(path), {}
    manifest = folder.manifest() or {"config": {}, "tasks": {}}
    e_split = e_split or bool(manifest["config"].get("e", path.resolve().parent.name == "pred_e"))
    for name, entry in manifest["tasks"].items():
        reject_unknown([entry["metric"]], (*METRICS, "perplexity"), "metric")
        task = Task(name, entry["suite"], entry["metric"], 0, first_line=entry["first_line"])
        records = [Record(f"{folder.task_path(name)}, index {i}", line) for i, line in folder.predictions(name).items()]
        results[name] = replace(
            _grade(task, records, e_split),
            expected=entry["samples"],
            prompts=entry["prompts"],
            cost=_cost(manifest, name),
            config=manifest["config"],
            data=str(entry.get("data_sha256")),
        )
    for file in sorted(path.glob("*.jsonl")):
        if file.stem not in manifest["tasks"] and not file.name.startswith("."):
            records = require_valid(parse_records(read_text(file), str(file)))
            task = _foreign_task(file, records, metric)
            if task.name in results:
                raise ValueError(f"{path} has two files for {task.name}; {file.name} is the second")
            # InfiniteBench's GPT-4 run was asked to repeat the first number, which its scorer therefore skips.
            skips = task.name == "math_calc" and path.resolve().name == "gpt4" and not manifest["tasks"]
            results[task.name] = _grade(task, records, e_split, drop_first_number if skips else str)
    if not results:
        raise ValueError(f"{path} has no prediction files (*.jsonl)")
    return results


def write_result(path: Path, results: dict[str, Graded]) -> None:
    write_json(
        path / "result.json", {name: each.groups if each.e_split else each.score for name, each in results.items()}
    )


def drop_first_number(prediction: str) -> str:
    return re.sub("[0-9]+", "", prediction, count=1)


def _cost(manifest: Mapping[str, Any], task: str) -> Cost:
    config, processes = manifest["config"], manifest["processes"]
    try:
        sizes = config["attention"]
        budget = (
            None
            if sizes["type"] == "origin"
            else sizes["n_init"] + sizes["n_local"] + sizes["topk"] * sizes["block_size"]
        )
        budget = min(filter(None, (budget, config["max_len"])), default=None)
        if config["method"] != "attention" and config.get("max_source_chars", MAX_SOURCE_CHARS):
            budget = None  # It is one of characters.
        only = len(manifest["tasks"]) == 1  # Older runs have only the time of all their tasks.
        times = [each.get("task_seconds", {task: each["seconds"]} if only else {}).get(task) for each in processes]
        known = [seconds for seconds in times if seconds is not None]
        peak = max((each["peak_device_bytes"] or each["peak_host_bytes"] for each in processes), default=0)
        return Cost(budget and int(budget), round(sum(known), 1) if known else None, round(peak / 2**30, 2) or None)
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError):
        return Cost()


def _foreign_task(file: Path, records: list[Record], metric: str | None) -> Task:
    if not records:
        raise ValueError(f"{file} has no predictions")
    name, fields = file.name.split(".")[0].removeprefix("preds_"), records[0].fields
    if "response" in fields and "choice_A" in fields:  # LongBench v2 names its file after the model.
        return replace(TASKS["longbench_v2"], name=file.stem)
    if name not in TASKS and "outputs" in fields:  # RULER
        return Task(name, "ruler", "contains" if name.startswith("qa_") else "recall", 0)
    if name not in TASKS and metric:
        return Task(name, "custom", metric, 0)
    try:
        reject_unknown([name], TASKS, "task")
    except ValueError as error:
        raise ValueError(f"{file}: {error} (a task of your own needs --metric)") from None
    return TASKS[name]


def _grade(task: Task, records: list[Record], e_split: bool, clean: Callable[[str], str] = str) -> Graded:
    scores = []
    for record in records:
        try:
            scores.append(_score(task, record.fields, clean))
            if e_split:
                as_length(record.fields.get("length"))
        except ValueError as error:
            raise ValueError(f"{record.where}: {error}") from error
    prompts = str(records[0].fields.get("prompts", "unknown")) if records else "unknown"
    return Graded(task, [record.fields for record in records], scores, len(records), prompts, e_split)


def _score(task: Task, line: dict[str, Any], clean: Callable[[str], str]) -> float:
    if task.metric == "perplexity":
        if not isinstance(line.get("loss"), float):
            raise ValueError("the line has no `loss`")
        return float(line["loss"])
    prediction = _first_of(line, ("response", "prediction", "pred"))
    if not isinstance(prediction, str):
        raise ValueError("the prediction must be a string")
    answers = as_answers(_first_of(line, ("answers", "ground_truth", "label", "answer", "outputs")))
    return 0.0 if line.get("error") else task.score(clean(prediction), answers, line.get("all_classes"))


def _first_of(line: dict[str, Any], names: Sequence[str]) -> Any:
    for name in names:
        if name in line:
            return line[name]
    raise ValueError(f"the line has none of {', '.join(names)}")

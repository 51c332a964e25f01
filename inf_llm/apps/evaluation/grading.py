"""Scores from prediction files, ours or the official harnesses'. Loads no model."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from ...settings.checks import reject_unknown
from ...storage.files import read_text
from ...storage.json_files import Json, Record, parse_records, require_valid, write_json
from ...storage.run_settings import StoredSettings
from ..runs.run_folder import RunFolder
from .intervals import Estimate, estimate
from .samples import as_length
from .tasks import TASKS, Task, as_answers, require_metric

ANSWER_FIELDS = ("answers", "ground_truth", "label", "answer", "outputs")  # Of one harness or another.

_REPLY_FIELDS = ("response", "prediction", "pred")
_LARGEST_LOSS = 700  # Its exponential is still a float.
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
    lines: list[Json]
    scores: list[float]
    expected: int
    prompts: str
    e_split: bool
    cost: Cost = field(default_factory=Cost)
    config: Json = field(default_factory=dict)
    wording: Json = field(default_factory=dict)  # The task's template and limits.
    data_digest: str | None = None
    group_by: str | None = None

    @property
    def is_perplexity(self) -> bool:
        return self.task.metric == "perplexity"

    @functools.cached_property
    def estimate(self) -> Estimate:
        if self.is_perplexity and self.scores:
            return Estimate(round(math.exp(min(fmean(self.scores), _LARGEST_LOSS)), 2))
        return estimate(self.scores)

    @property
    def score(self) -> float | None:
        return self.estimate.value

    @property
    def groups(self) -> dict[str, Graded]:
        """By the field `group_by`; or else LongBench-E's length buckets, or LongBench v2's groups."""
        if field := self.group_by:
            names = [f"{field}={line[field]}" if field in line else None for line in self.lines]
            return {name: self._where(each == name for each in names) for name in sorted(set(filter(None, names)))}
        if self.e_split:
            return self.length_buckets
        if self.task.suite == "longbench_v2":
            return {name: self._where(line.get(key) == name for line in self.lines) for name, key in _V2_GROUPS.items()}
        return {}

    @property
    def length_buckets(self) -> dict[str, Graded]:
        lengths = [as_length(line.get("length")) for line in self.lines]
        return {name: self._where(low <= each < high for each in lengths) for name, (low, high) in _E_BUCKETS.items()}

    def part(self, places: Sequence[int]) -> Graded:
        return replace(self, lines=[self.lines[i] for i in places], scores=[self.scores[i] for i in places])

    def count(self, flag: str) -> int:
        return sum(bool(line.get(flag)) for line in self.lines)

    def _where(self, marks: Iterable[bool]) -> Graded:
        return self.part([i for i, is_marked in enumerate(marks) if is_marked])


def grade(
    path: Path, e_split: bool = False, metric: str | None = None, group_by: str | None = None
) -> dict[str, Graded]:
    """`metric` is for files that are named after no known task."""
    if not path.is_dir():
        raise NotADirectoryError(f"{path} is not a folder")
    if metric is not None:
        require_metric(metric)
    folder = RunFolder(path)
    manifest = folder.manifest() or {"config": {}, "tasks": {}}
    e_split = e_split or bool(manifest["config"].get("e", path.resolve().parent.name == "pred_e"))
    results = {name: _grade_our_task(folder, manifest, name, e_split) for name in manifest["tasks"]}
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
    return {name: replace(graded, group_by=group_by) for name, graded in results.items()}


def _grade_our_task(folder: RunFolder, manifest: Json, name: str, e_split: bool) -> Graded:
    entry = manifest["tasks"][name]
    if entry["metric"] != "perplexity":
        require_metric(entry["metric"])
    task = Task(name, entry["suite"], entry["metric"], 0, first_line=entry["first_line"])
    predictions = folder.predictions(name)
    records = [Record(f"{predictions.path}, index {i}", line) for i, line in predictions.lines().items()]
    return replace(
        _grade(task, records, e_split),
        expected=entry["samples"],
        prompts=entry["prompts"],
        cost=_cost(manifest, name, folder.settings()),
        config=manifest["config"],
        wording={key: entry.get(key) for key in ("template", "max_new_tokens", "chat")},
        data_digest=str(entry.get("data_sha256")),
    )


def write_result(path: Path, results: dict[str, Graded]) -> None:
    scores: Json = {}
    for task, graded in results.items():
        if graded.e_split:
            scores[task] = {name: bucket.score for name, bucket in graded.length_buckets.items()}
        else:
            scores[task] = graded.score
    write_json(path / "result.json", scores)


def drop_first_number(prediction: str) -> str:
    return re.sub("[0-9]+", "", prediction, count=1)


def _cost(manifest: Json, task: str, stored: StoredSettings) -> Cost:
    """Scores do not need it, so a manifest that lacks its parts gives none."""
    try:
        peaks = [process["peak_device_bytes"] or process["peak_host_bytes"] for process in manifest["processes"]]
        return Cost(_budget(stored), _seconds(manifest, task), round(max(peaks, default=0) / 2**30, 2) or None)
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError):
        return Cost()


def _budget(stored: StoredSettings) -> int | None:
    config = stored.fields
    if config["method"] != "attention" and config.get("max_source_chars", stored.default_source_chars):
        return None  # It is one of characters.
    sizes = config["attention"]
    limits = [int(config["max_len"])] if config["max_len"] else []
    if sizes["type"] != "origin":
        limits.append(int(sizes["n_init"] + sizes["n_local"] + sizes["topk"] * sizes["block_size"]))
    return min(limits, default=None)


def _seconds(manifest: Json, task: str) -> float | None:
    times = []
    for process in manifest["processes"]:
        if task in process.get("task_seconds", ()):
            times.append(process["task_seconds"][task])
        elif "task_seconds" not in process and len(manifest["tasks"]) == 1:  # Older runs timed all tasks as one.
            times.append(process["seconds"])
    return round(sum(times), 1) if times else None


def _foreign_task(file: Path, records: list[Record], metric: str | None) -> Task:
    if not records:
        raise ValueError(f"{file} has no predictions")
    name = file.name.split(".")[0].removeprefix("preds_")
    fields = records[0].fields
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


def _score(task: Task, line: Json, clean: Callable[[str], str]) -> float:
    if task.metric == "perplexity":
        if not isinstance(line.get("loss"), float):
            raise ValueError("the line has no `loss`")
        return float(line["loss"])
    if "score" in line and line.keys().isdisjoint(_REPLY_FIELDS):  # It was published without its words.
        return _stored_score(line["score"])
    prediction = _first_of(line, _REPLY_FIELDS)
    if not isinstance(prediction, str):
        raise ValueError("the prediction must be a string")
    answers = answers_in(line)
    return 0.0 if line.get("error") else task.score(clean(prediction), answers, line.get("all_classes"))


def answers_in(line: Json) -> list[str]:
    return as_answers(_first_of(line, ANSWER_FIELDS))


def _stored_score(score: object) -> float:
    if not (isinstance(score, int | float) and 0 <= score <= 1):
        raise ValueError(f"the line has no prediction, so its score must be from 0 to 1, not {score!r:.40}")
    return float(score)


def _first_of(line: Json, names: Sequence[str]) -> object:
    for name in names:
        if name in line:
            return line[name]
    raise ValueError(f"the line has none of {', '.join(names)}")

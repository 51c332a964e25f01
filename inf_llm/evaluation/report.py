"""Runs side by side, on the records that they share."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from .grading import Graded
from .tables import Rows, as_csv, as_latex, as_markdown
from .tasks import as_answers

Runs = Mapping[str, Mapping[str, Graded]]

_RESAMPLES = 2000
_IDENTITY = ("answers", "ground_truth", "label", "answer", "outputs")


class Line(NamedTuple):
    """One task of one run. `difference` is from the baseline's score."""

    task: str
    run: str
    records: int
    score: float | None
    low: float | None
    high: float | None
    difference: float | None
    difference_low: float | None
    difference_high: float | None
    evidence_seen: float | None
    budget: int | None
    seconds: float | None
    peak_gib: float | None


@dataclass(frozen=True)
class Report:
    """The first of the `runs` is the baseline. `notes` say what was left out."""

    runs: Runs
    notes: Sequence[str]

    @classmethod
    def of(cls, runs: Runs) -> Report:
        paired, notes = {run: dict(results) for run, results in runs.items()}, []
        for task in _tasks(runs):
            having = {run: results[task] for run, results in runs.items() if task in results}
            if len(metrics := {graded.task.metric for graded in having.values()}) > 1:
                raise ValueError(f"{task} was graded by different metrics: {', '.join(sorted(metrics))}")
            everyone = [line for graded in having.values() for line in graded.lines]
            common = [name for name in ("_id", "length", "depth") if all(x.get(name) is not None for x in everyone)]
            places = {run: {key: i for i, key in enumerate(_keys(each, common))} for run, each in having.items()}
            shared = [key for key in next(iter(places.values())) if all(key in own for own in places.values())]
            if any(len(own) > len(shared) for own in places.values()):
                counts = ", ".join(str(len(own)) for own in places.values())
                notes.append(
                    f"{task}: the runs have {counts} records, and are compared on the {len(shared)} that they share"
                )
            for run, graded in having.items():
                own = [places[run][key] for key in shared]
                lines, scores = [graded.lines[i] for i in own], [graded.scores[i] for i in own]
                paired[run][task] = replace(graded, lines=lines, scores=scores)
        return cls(paired, notes)

    def lines(self) -> Iterator[Line]:
        baseline = next(iter(self.runs.values()))
        for task in _tasks(self.runs):
            for run, graded in ((run, results[task]) for run, results in self.runs.items() if task in results):
                base, difference, differences = baseline.get(task), None, []
                if base and base is not graded and base.score is not None and graded.score is not None:
                    differences = [own - other for own, other in zip(graded.scores, base.scores, strict=True)]
                    difference = round(graded.score - base.score, 2)
                seen = [x for line in graded.lines if isinstance(x := line.get("evidence_seen"), int | float)]
                evidence = round(100 * fmean(seen), 1) if seen else None
                own = len(graded.scores), graded.score, *interval(graded.scores)
                yield Line(task, run, *own, difference, *interval(differences), evidence, **graded.cost._asdict())

    def markdown(self) -> str:
        notes = [as_markdown([["note"], *([note] for note in self.notes)])] if self.notes else []
        return "\n".join([table(self.runs), as_markdown(self._for_reading()), *notes])

    def csv(self) -> str:
        return as_csv([Line._fields, *self.lines()])

    def latex(self) -> str:
        return as_latex(self._for_reading(), text_columns=2)

    def _for_reading(self) -> Rows:
        header = [
            "task",
            "run",
            "n",
            "score",
            "against the baseline",
            "evidence seen, %",
            "budget",
            "seconds",
            "peak GiB",
        ]
        rows = (
            [*x[:3], _with_interval(x.score, x.low, x.high), _with_interval(*x[6:9], sign="+"), *x[9:]]
            for x in self.lines()
        )
        return [header, *rows]


def interval(scores: Sequence[float]) -> tuple[float | None, float | None]:
    """A seeded 95% percentile bootstrap of the mean, in percent."""
    if len(scores) < 2:
        return None, None
    rng, values = np.random.default_rng(0), np.asarray(scores)
    means = [rng.choice(values, len(values)).mean() for _ in range(_RESAMPLES)]
    low, high = 100 * np.percentile(means, [2.5, 97.5])
    return round(float(low), 2), round(float(high), 2)


def table(runs: Runs) -> str:
    """Markdown: a row for each task and each of its groups, and a column for each run."""
    rows = [["task", *runs]]
    for task in _tasks(runs):
        graded = [results.get(task) for results in runs.values()]
        rows.append([task, *map(_cell, graded)])
        for group in dict.fromkeys(group for each in graded if each for group in each.groups):
            scores = [each.groups.get(group) if each else None for each in graded]
            rows.append([f"{task} {group}", *map(_with_interval, scores)])
    prompts = (", ".join(sorted({each.prompts for each in results.values()})) for results in runs.values())
    return as_markdown([*rows, ["prompts", *prompts]])


def _tasks(runs: Runs) -> list[str]:
    return list(dict.fromkeys(task for results in runs.values() for task in results))


def _keys(graded: Graded, fields: Sequence[str]) -> Iterator[tuple[str, int]]:
    """A record is known by its label and these fields, and by how many with the same came before it."""
    counts: Counter[str] = Counter()
    for line in graded.lines:
        label = next((as_answers(line[name]) for name in _IDENTITY if name in line), graded.data)
        counts[key := json.dumps([label, *(line[name] for name in fields)])] += 1
        yield key, counts[key]


def _with_interval(value: float | None, low: float | None = None, high: float | None = None, sign: str = "") -> str:
    if value is None:
        return "-"
    return f"{value:{sign}.2f}" + ("" if low is None else f" [{low:{sign}.1f}, {high:{sign}.1f}]")


def _cell(graded: Graded | None) -> str:
    if graded is None:
        return "-"
    count = len(graded.scores)
    notes = [f"n={count}" + (f" of {graded.expected}" if count != graded.expected else "")]
    notes += [
        f"{graded.count(flag)} {word}"
        for flag, word in (("truncated", "cut"), ("error", "failed"))
        if graded.count(flag)
    ]
    return f"{_with_interval(graded.score, *interval(graded.scores))} ({', '.join(notes)})"

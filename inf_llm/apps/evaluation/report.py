"""Runs side by side, on the records that they share."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from ...storage.json_files import Json
from ...storage.run_settings import ATTENTION_BEFORE
from .grading import ANSWER_FIELDS, Graded, answers_in
from .intervals import Estimate, estimate_difference

Runs = Mapping[str, Mapping[str, Graded]]  # By run, and then by task.

_LONGEST_VALUE = 60  # Characters of a setting that are shown.


class Line(NamedTuple):
    """One task of one run, or one group of its records. `difference` is from the baseline's score."""

    task: str
    run: str
    graded: Graded
    difference: Estimate

    @property
    def evidence_seen(self) -> float | None:
        shares = [line.get("evidence_seen") for line in self.graded.lines]
        known = [share for share in shares if isinstance(share, int | float)]
        return round(100 * fmean(known), 1) if known else None


class Disagreement(NamedTuple):
    """Record `number` of a task, counted from 1, in one run and in the baseline."""

    task: str
    number: int
    run: str
    score: float
    base_score: float
    line: Json
    base_line: Json


@dataclass(frozen=True)
class Report:
    """Within a task, all `runs` have the same records in the same order. `notes` say what was left out."""

    runs: Runs
    baseline: str
    notes: Sequence[str]
    labels: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, runs: Runs, baseline: str | None = None, labels: Mapping[str, str] | None = None) -> Report:
        paired: dict[str, dict[str, Graded]] = {run: {} for run in runs}
        notes: list[str] = []
        for task in tasks_of(runs):
            results = _comparable(task, runs, notes)
            for run, graded in _paired(task, results, notes).items():
                paired[run][task] = graded
        if not any(paired.values()):
            raise ValueError("no run has any results yet")
        having = {run: results for run, results in paired.items() if results}
        return cls(having, baseline or next(iter(having)), notes, labels or {})

    def label(self, name: str) -> str:
        return self.labels.get(name, name)

    def results_of(self, task: str) -> dict[str, Graded]:
        return {run: results[task] for run, results in self.runs.items() if task in results}

    def lines(self) -> Iterator[Line]:
        for task in tasks_of(self.runs):
            results = self.results_of(task)
            yield from self._lines(task, results)
            groups = {run: graded.groups for run, graded in results.items() if graded.group_by}
            for group in dict.fromkeys(name for own in groups.values() for name in own):
                yield from self._lines(
                    f"{task} {group}", {run: own[group] for run, own in groups.items() if group in own}
                )

    def disagreements(self) -> Iterator[Disagreement]:
        """The records on which a run and the baseline score differently."""
        for task in tasks_of(self.runs):
            results = self.results_of(task)
            base = results.pop(self.baseline, None)
            for run, graded in results.items() if base and not base.is_perplexity else ():
                assert base
                for place, (score, other) in enumerate(zip(graded.scores, base.scores, strict=True)):
                    line = graded.lines[place]
                    if score != other:
                        number = (line.get("index", place) if "prompts" in line else place) + 1
                        yield Disagreement(task, number, run, score, other, line, base.lines[place])

    def differing_settings(self) -> dict[str, dict[str, str]]:
        """For each setting that is not the same in all runs, each run's value."""
        settings = {run: _settings_of(results) for run, results in self.runs.items()}
        names = dict.fromkeys(name for own in settings.values() for name in own)
        differing = [name for name in names if len({repr(own[name]) for own in settings.values() if name in own}) > 1]
        return {name: {run: _written(own.get(name)) for run, own in settings.items()} for name in differing}

    def _lines(self, task: str, results: Mapping[str, Graded]) -> Iterator[Line]:
        base = results.get(self.baseline)
        for run, graded in results.items():
            yield Line(task, run, graded, Estimate() if base is None or base is graded else _difference(graded, base))


def tasks_of(runs: Runs) -> list[str]:
    return list(dict.fromkeys(task for results in runs.values() for task in results))


def _comparable(task: str, runs: Runs, notes: list[str]) -> dict[str, Graded]:
    """A run that has barely begun would leave little to compare, so finished ones are compared alone if they can be."""
    begun = {run: results[task] for run, results in runs.items() if task in results and results[task].lines}
    finished = {run: graded for run, graded in begun.items() if len(graded.lines) >= graded.expected}
    kept = finished if len(finished) >= 2 else begun
    if missing := [run for run in runs if run not in begun]:
        notes.append(f"{task}: no results from {', '.join(missing)}")
    for run, graded in begun.items():
        if len(graded.lines) < graded.expected:
            fate = "unfinished" if run in kept else "left out"
            notes.append(f"{task}: {run} is {fate}, with {len(graded.lines)} of {graded.expected} records")
    metrics = {graded.task.metric for graded in kept.values()}
    if len(metrics) > 1:
        raise ValueError(f"{task} was graded by different metrics: {', '.join(sorted(metrics))}")
    return kept


def _paired(task: str, results: Mapping[str, Graded], notes: list[str]) -> dict[str, Graded]:
    lines = [line for graded in results.values() for line in graded.lines]
    fields = [name for name in ("_id", "length", "depth") if all(line.get(name) is not None for line in lines)]
    has_answers = all(not line.keys().isdisjoint(ANSWER_FIELDS) for line in lines)
    places = {
        run: {key: i for i, key in enumerate(_keys(graded, fields, has_answers))} for run, graded in results.items()
    }
    shared = [key for key in next(iter(places.values()), {}) if all(key in own for own in places.values())]
    if any(len(own) > len(shared) for own in places.values()):
        counts = ", ".join(str(len(own)) for own in places.values())
        notes.append(f"{task}: the runs have {counts} records, and are compared on the {len(shared)} that they share")
    return {run: graded.part([places[run][key] for key in shared]) for run, graded in results.items()}


def _keys(graded: Graded, fields: Sequence[str], has_answers: bool) -> Iterator[tuple[str, int]]:
    """A record is known by its answers and these fields, and by how many with the same came before it.

    Without answers, it is known by its place in the data.
    """
    counts: Counter[str] = Counter()
    for line in graded.lines:
        mark = answers_in(line) if has_answers else [graded.data_digest, line.get("index")]
        key = json.dumps([mark, *(line[name] for name in fields)])
        counts[key] += 1
        yield key, counts[key]


def _difference(graded: Graded, base: Graded) -> Estimate:
    if graded.score is None or base.score is None:
        return Estimate()
    if graded.is_perplexity or len(graded.scores) != len(base.scores):  # Two runs may group their records unalike.
        return Estimate(round(graded.score - base.score, 2))
    return estimate_difference([graded.scores], [base.scores])


def _settings_of(results: Mapping[str, Graded]) -> dict[str, object]:
    """None, for the files of another harness."""
    settings = dict(next(iter(results.values())).config)
    if "search" in settings:
        settings["search version"] = settings.pop("search")
    if isinstance(settings.get("attention"), dict):
        settings |= ATTENTION_BEFORE | settings.pop("attention")
    for task, graded in results.items():
        settings |= {f"{task}: {name}": value for name, value in graded.wording.items()}
    return settings


def _written(value: object) -> str:
    text = "none" if value is None else str(value)
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 3] + "..."

"""A report's tables: Markdown to read, CSV to compute with, and LaTeX for a paper."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...display.tables import Latex, Rows, as_csv, as_latex, as_markdown
from .grading import Cost, Graded
from .intervals import Estimate, estimate, estimate_difference
from .report import Report, Runs, tasks_of

_MOST_TASK_COLUMNS = 7  # With more, the table would not fit a page's width.
_MOST_RECORDS = 40
_LONGEST_CELL = 60  # Characters.


def scores_table(runs: Runs) -> str:
    """Markdown: a row for each task and each of its groups, and a column for each run."""
    return as_markdown(_score_rows(runs))


def _score_rows(runs: Runs) -> list[list[str]]:
    rows = [["task", *runs]]
    for task in tasks_of(runs):
        results = [own.get(task) for own in runs.values()]
        rows.append([task, *map(_score_cell, results)])
        groups = [graded.groups if graded else {} for graded in results]
        for name in dict.fromkeys(name for own in groups for name in own):
            rows.append([f"{task} {name}", *(own[name].estimate.written() if name in own else "-" for own in groups)])
    prompts = (", ".join(sorted({graded.prompts for graded in own.values()})) for own in runs.values())
    return [*rows, ["prompts", *prompts]]


def markdown(report: Report) -> str:
    header = ["task", "run", "n", "score", "against the baseline", "evidence seen, %", "budget", "seconds", "peak GiB"]
    rows: list[Sequence[object]] = [header]
    for line in report.lines():
        scores = [len(line.graded.scores), line.graded.estimate.written(), line.difference.written(sign="+")]
        rows.append([line.task, line.run, *scores, line.evidence_seen, *line.graded.cost])
    tables = [_overview(report), as_markdown(rows)]
    headings, *differing = _disagreement_rows(report)
    if differing:
        shown = [[str(cell)[:_LONGEST_CELL] for cell in row] for row in differing[:_MOST_RECORDS]]
        more = [[f"and {len(differing) - len(shown):,} more, in records.csv"]] if len(differing) > len(shown) else []
        tables.append(as_markdown([headings, *shown, *([*row, *[""] * (len(headings) - 1)] for row in more)]))
    if report.differing_settings():
        tables.append(as_markdown(_settings_rows(report)))
    if report.notes:
        tables.append(as_markdown([["note"], *([note] for note in report.notes)]))
    return "\n".join(tables)


def _overview(report: Report) -> str:
    """As `scores_table`, with labels, the mean and the model."""
    header, *rows = _score_rows(report.runs)
    summary = [
        [
            heading,
            *(column[run].written("+" * (heading == "Difference")) if run in column else "" for run in report.runs),
        ]
        for heading, column in _summary(report).items()
    ]
    models = [["model", *(_model_of(results) for results in report.runs.values())]]
    labelled = [[report.label(row[0]), *row[1:]] for row in rows]
    return as_markdown([list(map(report.label, header)), *labelled[:-1], *summary, labelled[-1], *models])


def _model_of(results: Mapping[str, Graded]) -> str:
    return str(next(iter(results.values())).config.get("model", "unknown"))


def records_csv(report: Report) -> str:
    return as_csv(_disagreement_rows(report))


def _disagreement_rows(report: Report) -> list[list[object]]:
    rows: list[list[object]] = [
        [
            "task",
            "record",
            "run",
            "against the baseline",
            "score",
            "baseline's",
            "question",
            "reply",
            "baseline's reply",
        ]
    ]
    for each in report.disagreements():
        scores = [round(100 * score, 1) for score in (each.score, each.base_score)]
        texts = [each.line.get("question", ""), each.line.get("pred", ""), each.base_line.get("pred", "")]
        rows.append(
            [each.task, each.number, each.run, "wins" if each.score > each.base_score else "loses", *scores, *texts]
        )
    return rows


def csv(report: Report) -> str:
    scores = ["records", "score", "low", "high", "difference", "difference_low", "difference_high"]
    rows: list[Sequence[object]] = [["task", "run", *scores, "evidence_seen", *Cost._fields, "settings"]]
    differing = report.differing_settings()
    for line in report.lines():
        numbers = [len(line.graded.scores), *line.graded.estimate, *line.difference, line.evidence_seen]
        settings = " ".join(f"{name}={values[line.run]}" for name, values in differing.items())
        rows.append([line.task, line.run, *numbers, *line.graded.cost, settings])
    return as_csv(rows)


def latex(report: Report) -> str:
    """Methods by tasks, with their mean and its distance from the baseline. The best of each task is bold."""
    columns = {task: _task_cells(report.results_of(task)) for task in tasks_of(report.runs)}
    summary = _summary_cells(report)
    headings = [*map(report.label, columns), *summary]
    cells = [*columns.values(), *summary.values()]
    rows: list[Sequence[object]] = [["Method", *headings]]
    rows += [[report.label(run), *(column.get(run) for column in cells)] for run in report.runs]
    if len(columns) > max(_MOST_TASK_COLUMNS, len(report.runs)):
        rows = [["Task", *map(report.label, report.runs)], *list(zip(*rows, strict=True))[1:]]
    return as_latex(rows)


def settings_latex(report: Report) -> str:
    header, *rows = _settings_rows(report)
    return as_latex([["Setting", *(report.label(str(run)) for run in header[1:])], *rows])


def _settings_rows(report: Report) -> Rows:
    rows = ([name, *values.values()] for name, values in report.differing_settings().items())
    return [["setting", *report.runs], *rows]


def _task_cells(results: Mapping[str, Graded]) -> dict[str, Latex]:
    lowest_is_best = any(graded.is_perplexity for graded in results.values())
    return _cells({run: graded.estimate for run, graded in results.items()}, lowest_is_best)


def _summary_cells(report: Report) -> dict[str, dict[str, Latex]]:
    return {
        heading: {run: _cell(each, sign="+") for run, each in column.items()}
        if heading == "Difference"
        else _cells(column)
        for heading, column in _summary(report).items()
    }


def _summary(report: Report) -> dict[str, dict[str, Estimate]]:
    """Of the tasks that every run has. Perplexity is on another scale."""
    everywhere = [task for task in tasks_of(report.runs) if len(report.results_of(task)) == len(report.runs)]
    scores = {
        run: [results[task].scores for task in everywhere if not results[task].is_perplexity]
        for run, results in report.runs.items()
    }
    count = len(next(iter(scores.values())))
    if not count:
        return {}
    heading = "Mean" if count == len(tasks_of(report.runs)) else f"Mean of {count}"
    summary = {heading: {run: estimate(*own) for run, own in scores.items()}}
    if (base := scores.pop(report.baseline, None)) and scores:
        summary["Difference"] = {run: estimate_difference(own, base) for run, own in scores.items()}
    return summary


def _cells(estimates: Mapping[str, Estimate], lowest_is_best: bool = False) -> dict[str, Latex]:
    values = {run: round(each.value, 1) for run, each in estimates.items() if each.value is not None}
    best = (min if lowest_is_best else max)(values.values(), default=None)
    return {run: _cell(estimates[run], is_bold=value == best) for run, value in values.items()}


def _cell(score: Estimate, sign: str = "", is_bold: bool = False) -> Latex:
    if score.value is None:
        return Latex("-")
    value = f"{score.value:{sign}.1f}"
    value = rf"$\mathbf{{{value}}}$" if is_bold else f"${value}$"
    if score.low is None or score.high is None:
        return Latex(value)
    # Under the value, so that it does not widen the table.
    interval = rf"{{\scriptsize$[{round(score.low)},{round(score.high)}]$}}"
    return Latex(rf"\begin{{tabular}}[t]{{@{{}}c@{{}}}}{value}\\[-3pt]{interval}\end{{tabular}}")


def _score_cell(graded: Graded | None) -> str:
    if graded is None:
        return "-"
    count = len(graded.scores)
    notes = [f"n={count}" if count == graded.expected else f"n={count} of {graded.expected}"]
    for flag, word in (("truncated", "cut"), ("error", "failed")):
        if graded.count(flag):
            notes.append(f"{graded.count(flag)} {word}")
    if stopped := sum(line.get("finish_reason") == "length" for line in graded.lines):
        notes.append(f"{stopped} at the token limit")
    return f"{graded.estimate.written()} ({', '.join(notes)})"

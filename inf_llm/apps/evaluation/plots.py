"""Pictures of a report. Each function draws one, if the runs have data for it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from ...display.figures import label_log_axis, line_style, panels, tick_label
from ...display.plain_text import without_controls
from .grading import Graded
from .intervals import Estimate, estimate
from .report import Report, tasks_of
from .tasks import CHINESE

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.image import AxesImage

Series = Mapping[str, Mapping[int, Estimate]]  # By a line's label, its points.

_SCORE = "score, with its 95% interval"
# These follow the budget.
_SIZES = ["n_init", "n_local", "topk", "block_size", "exc_block_size", "reread", "shortlist", "max_len", "exact_window"]
_SIZES += ["piece_size", "piece_lead"]
_NUDGE = 0.02  # Of the axis, between lines that would otherwise hide each other.
_MOST_MAPS_ACROSS = 6


def draw_all(report: Report, folder: Path) -> list[Path]:
    """Each as PDF and PNG."""
    written = []
    for draw in (score_by_task, score_by_length, score_by_budget, needle_map, perplexity):
        paths = [folder / f"{draw.__name__}.{kind}" for kind in ("png", "pdf")]
        try:
            if draw(report, paths):
                written += paths
        except (LookupError, TypeError, OverflowError) as error:
            raise ValueError(f"a prediction's length, depth or loss_by_position cannot be drawn ({error!r})") from error
    return written


def score_by_task(report: Report, paths: Sequence[Path]) -> bool:
    tasks = _scored_tasks(report)
    if not tasks:
        return False
    thickness = 0.8 / len(report.runs)
    with panels(paths, [""], size=(6.5, 0.8 + len(tasks) * (0.2 + 0.2 * len(report.runs)))) as (axes,):
        for number, (run, results) in enumerate(report.runs.items()):
            scores = {place: results[task].estimate for place, task in enumerate(tasks) if task in results}
            style = line_style(number)
            style["linestyle"] = "none"
            if scores:
                axes.errorbar(
                    [score.value or 0 for score in scores.values()],
                    [place - 0.4 + (number + 0.5) * thickness for place in scores],
                    xerr=list(zip(*(score.margins for score in scores.values()), strict=True)),
                    label=report.label(run),
                    capsize=3,
                    **style,
                )
        for place in range(1, len(tasks), 2):
            axes.axhspan(place - 0.5, place + 0.5, color="0.95", zorder=0)
        axes.set_yticks(range(len(tasks)), [without_controls(report.label(task)) for task in tasks])
        axes.set(xlabel=_SCORE, xlim=(-3, 103), ylim=(len(tasks) - 0.5, -0.5))
    return True


def score_by_length(report: Report, paths: Sequence[Path]) -> bool:
    by_task = {
        task: {report.label(run): _by_length(graded) for run, graded in report.results_of(task).items()}
        for task in _scored_tasks(report)
    }
    by_task = {task: series for task, series in by_task.items() if any(series.values())}
    if not by_task:
        return False
    with panels(paths, list(map(report.label, by_task))) as each:
        for axes, (task, series) in zip(each, by_task.items(), strict=True):
            _draw_series(axes, series, list(map(report.label, report.runs)))
            axes.set_xlabel(f"length ({_unit_of_length(next(iter(report.results_of(task).values())))})")
    return True


def score_by_budget(report: Report, paths: Sequence[Path]) -> bool:
    """A line joins the runs that differ only in their budget."""
    methods = _methods(report)
    by_task: dict[str, dict[str, dict[int, Estimate]]] = {}
    for task in _scored_tasks(report):
        for run, graded in report.results_of(task).items():
            if graded.cost.budget:
                by_task.setdefault(task, defaultdict(dict))[methods[run]][graded.cost.budget] = graded.estimate
    if not any(len(points) > 1 for series in by_task.values() for points in series.values()):
        return False
    with panels(paths, list(map(report.label, by_task))) as each:
        for axes, series in zip(each, by_task.values(), strict=True):
            _draw_series(axes, series, list(dict.fromkeys(methods.values())))
            axes.set_xlabel("budget (tokens)")
    return True


def needle_map(report: Report, paths: Sequence[Path]) -> bool:
    maps = {
        f"{report.label(run)}\n{report.label(task)}": graded
        for task in _scored_tasks(report)
        for run, graded in report.results_of(task).items()
        if graded.task.suite == "probes" and all("depth" in line for line in graded.lines)
    }
    if not maps:
        return False
    columns = min(len(report.runs) if len(report.runs) > 1 else len(maps), len(maps), _MOST_MAPS_ACROSS)
    with panels(paths, list(maps), size=(2.5, 2.6), columns=columns) as each:
        images = [_draw_needles(axes, graded) for axes, graded in zip(each, maps.values(), strict=True)]
        figure = each[0].figure
        figure.supxlabel("length (tokens)", fontsize=11)
        figure.supylabel("depth of the fact", fontsize=11)
        figure.colorbar(images[0], ax=each, label="score", aspect=30)
    return True


def perplexity(report: Report, paths: Sequence[Path]) -> bool:
    results = report.results_of("perplexity")
    if not results:
        return False
    with panels(paths, [""]) as (axes,):
        for run, graded in results.items():
            style = line_style(list(report.runs).index(run))
            for line in graded.lines:
                positions, losses = zip(*line["loss_by_position"], strict=True)
                axes.plot(positions, list(map(math.exp, losses)), markersize=4, label=report.label(run), **style)
        axes.set(yscale="log", xlabel="position (tokens)", ylabel="perplexity")
        axes.yaxis.set_major_formatter("{x:,g}")
        low, high = axes.get_ylim()
        axes.yaxis.set_minor_formatter("{x:,g}" if high < 10 * low else "")
        axes.grid(alpha=0.3, which="both")
    return True


def _scored_tasks(report: Report) -> list[str]:
    first = {task: next(iter(report.results_of(task).values())) for task in tasks_of(report.runs)}
    return [task for task, graded in first.items() if graded.scores and not graded.is_perplexity]


def _methods(report: Report) -> dict[str, str]:
    """For each run, what sets it apart from the others, but for its sizes."""
    differing = report.differing_settings()
    kept = {name: values for name, values in differing.items() if name not in _SIZES}
    if "0" in differing.get("reread", {}).values():
        kept["reread"] = {run: "0" if value == "0" else "on" for run, value in differing["reread"].items()}
    return {run: ", ".join(f"{name}={values[run]}" for name, values in kept.items()) for run in report.runs}


def _by_length(graded: Graded) -> dict[int, Estimate]:
    """Probes have set lengths; the others go to the nearest power of two."""
    groups = defaultdict(list)
    field = "length" if _has_lengths(graded) else "token_length"
    for line, score in zip(graded.lines, graded.scores, strict=True):
        length = line.get(field)
        if isinstance(length, int) and length > 0:
            groups[length if graded.task.suite == "probes" else 2 ** round(math.log2(length))].append(score)
    return {length: estimate(scores) for length, scores in groups.items()}


def _has_lengths(graded: Graded) -> bool:
    return all(isinstance(line.get("length"), int) for line in graded.lines)


def _unit_of_length(graded: Graded) -> str:
    if graded.task.suite in ("probes", "ruler", "questions") or not _has_lengths(graded):
        return "tokens"
    return "characters" if graded.task.name in CHINESE else "words"


def _draw_series(axes: Axes, series: Series, labels: Sequence[str]) -> None:
    """A line's place among the `labels` gives it the same style in every panel."""
    ticks = sorted({x for points in series.values() for x in points})
    nudge = max(ticks[-1] / ticks[0], 2) ** _NUDGE
    for label, points in series.items():
        if not points:
            continue
        number = labels.index(label)
        places = sorted(points)
        axes.errorbar(
            [x * nudge ** (number - (len(labels) - 1) / 2) for x in places],
            [points[x].value or 0 for x in places],
            yerr=list(zip(*(points[x].margins for x in places), strict=True)),
            label=label,
            capsize=2,
            elinewidth=0.7,
            **line_style(number),
        )
    axes.set(xscale="log", xlim=(ticks[0] / nudge**8, ticks[-1] * nudge**8), ylim=(-4, 104), ylabel=_SCORE)
    label_log_axis(axes.xaxis, ticks)


def _draw_needles(axes: Axes, graded: Graded) -> AxesImage:
    """A cell says "failed" if none of its records could be run, as for a text that is too long."""
    cells = defaultdict(list)
    for line, score in zip(graded.lines, graded.scores, strict=True):
        cells[line["depth"], line["length"]].append(100 * score)
    depths = sorted({depth for depth, _ in cells})
    lengths = sorted({length for _, length in cells})
    ran = {(line["depth"], line["length"]) for line in graded.lines if not line.get("error")}
    means = {cell: fmean(cells[cell]) for cell in ran}
    grid = [[means.get((depth, length), math.nan) for length in lengths] for depth in depths]
    for depth, length in cells:
        mean = means.get((depth, length))
        colour = "white" if mean is not None and mean < 60 else "black"
        place = lengths.index(length), depths.index(depth)
        axes.text(
            *place, "failed" if mean is None else f"{mean:.0f}", color=colour, ha="center", va="center", fontsize=9
        )
    axes.set_xticks(range(len(lengths)), list(map(tick_label, lengths)), fontsize=9)
    axes.set_yticks(range(len(depths)), [f"{depth:.0%}" for depth in depths], fontsize=9)
    return axes.imshow(grid, vmin=0, vmax=100, cmap="viridis", aspect="auto")

"""Pictures of graded runs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from ..display.figures import label_log_axis, line_style, save_panels
from ..display.plain_text import without_controls
from .grading import Graded
from .report import Line, Report

_SETS_APART = ("model", "method", "type", "lookup", "memory", "reread", "block_dtype", "bulk_probes", "truncation")


def draw_all(report: Report, folder: Path) -> list[Path]:
    """Whichever of the four pictures the runs have data for, each as PDF and PNG."""
    by_task: dict[str, dict[str, Graded]] = defaultdict(dict)
    for run, results in report.runs.items():
        for task, graded in results.items():
            by_task[task][without_controls(run)] = graded
    styles = {without_controls(run): line_style(i) for i, run in enumerate(report.runs)}
    losses = by_task.pop("perplexity", {})
    lengths = [(task, each) for task, each in by_task.items() if any(map(_by_length, each.values()))]
    needles = [
        (f"{task}: {run}", graded)
        for task, each in by_task.items()
        for run, graded in each.items()
        if graded.task.suite == "probes" and graded.lines
    ]
    lines = [line for line in report.lines() if line.budget and line.score is not None]
    labels, budgets = _series({line.run: report.runs[line.run][line.task].config for line in lines}), defaultdict(list)
    for line in lines if len({line.budget for line in lines}) > 1 else ():
        budgets[line.task].append((labels[line.run], line))
    pictures: dict[str, tuple[Sequence[tuple[str, Any]], Callable[[Any, Any], None]]] = {
        "score_by_length": (lengths, partial(_draw_lengths, styles=styles)),
        "score_by_budget": (list(budgets.items()), _draw_budgets),
        "needle_map": (needles, _draw_needles),
        "perplexity": ([("perplexity by position", losses)] * bool(losses), partial(_draw_losses, styles=styles)),
    }
    written = []
    for name, (panels, draw) in pictures.items():
        if panels:
            written += (paths := [folder / f"{name}.png", folder / f"{name}.pdf"])
            try:
                save_panels(paths, panels, draw)
            except (LookupError, TypeError, OverflowError) as error:
                raise ValueError(
                    f"a prediction's length, depth or loss_by_position cannot be drawn ({error!r})"
                ) from error
    return written


def _draw_budgets(axes: Any, points: list[tuple[str, Line]]) -> None:
    series = defaultdict(list)
    for label, line in sorted(points, key=lambda point: point[1].budget or 0):
        series[label].append(line)
    for i, (label, lines) in enumerate(series.items()):
        spreads = [(x.score - (x.low or 0), x.high - x.score) if x.high and x.score else (0, 0) for x in lines]
        budgets = [(x.budget or 0) * 1.02 ** (i - (len(series) - 1) / 2) for x in lines]  # So that bars do not overlap.
        errors = [[max(each, 0) for each in side] for side in zip(*spreads, strict=True)]
        axes.errorbar(
            budgets, [x.score for x in lines], errors, label=label, capsize=3, elinewidth=0.8, **line_style(i)
        )
    axes.set(xscale="log", xlabel="budget (tokens)", ylabel="score, with its 95% interval")
    label_log_axis(axes.xaxis, sorted({line.budget or 0 for _, line in points}))
    axes.legend(fontsize=9)


def _series(configs: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """For each run, what sets it apart from the others, but for its budget."""
    flat = {run: {**config, **config["attention"]} for run, config in configs.items()}
    for own in flat.values():
        own["reread"] = "on" if own.get("reread") else 0
    keys = [key for key in _SETS_APART if len({repr(own.get(key)) for own in flat.values()}) > 1]
    return {
        run: without_controls(", ".join(f"{key}={own.get(key)}" for key in keys or ["method"]))
        for run, own in flat.items()
    }


def _by_length(graded: Graded) -> dict[int, list[float]]:
    """Probes have set lengths; the others go to the nearest power of two."""
    groups = defaultdict(list)
    for line, score in zip(graded.lines, graded.scores, strict=True):
        length = line.get("length") if isinstance(line.get("length"), int) else line.get("token_length")
        if isinstance(length, int) and length > 0:
            groups[length if graded.task.suite == "probes" else 2 ** round(math.log2(length))].append(score)
    return dict(sorted(groups.items()))


def _draw_lengths(axes: Any, runs: dict[str, Graded], styles: dict[str, dict[str, object]]) -> None:
    ticks: set[int] = set()
    for run, graded in runs.items():
        groups = _by_length(graded)
        ticks |= groups.keys()
        means = [100 * fmean(scores) for scores in groups.values()]
        axes.plot(list(groups), means, label=run, clip_on=False, **styles[run])
    unit = "tokens" if next(iter(runs.values())).task.suite in ("probes", "longbench_v2") else "words or characters"
    axes.set(xscale="log", xlabel=f"length ({unit})", ylabel="score")
    axes.set_ylim(bottom=0)
    label_log_axis(axes.xaxis, sorted(ticks))
    axes.legend(fontsize=9)


def _draw_needles(axes: Any, graded: Graded) -> None:
    cells = defaultdict(list)
    for line, score in zip(graded.lines, graded.scores, strict=True):
        cells[line["depth"], line["length"]].append(100 * score)
    depths, lengths = (sorted(set(values)) for values in zip(*cells, strict=True))
    grid = [[fmean(cells.get((depth, length), [math.nan])) for length in lengths] for depth in depths]
    image = axes.imshow(grid, vmin=0, vmax=100, cmap="viridis", aspect="auto")
    axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
    axes.set_yticks(range(len(depths)), [f"{depth:.0%}" for depth in depths])
    axes.set(xlabel="length (tokens)", ylabel="depth of the fact")
    axes.figure.colorbar(image, label="score")


def _draw_losses(axes: Any, runs: dict[str, Graded], styles: dict[str, dict[str, object]]) -> None:
    for run, graded in runs.items():
        for line in graded.lines:
            positions, losses = zip(*line["loss_by_position"], strict=True)
            axes.plot(positions, [math.exp(loss) for loss in losses], markersize=4, label=run, **styles[run])
    axes.set(yscale="log", xlabel="position (tokens)", ylabel="perplexity")
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.yaxis.set_minor_formatter("")
    axes.grid(alpha=0.3, which="both")
    axes.legend()

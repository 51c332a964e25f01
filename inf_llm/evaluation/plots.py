"""Pictures of graded runs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from ..extras import require
from ..storage.files import replacing
from .grading import Graded
from .report import Runs


def draw_all(runs: Runs, folder: Path) -> list[Path]:
    """Whichever of the three pictures the runs have data for."""
    by_task: dict[str, dict[str, Graded]] = defaultdict(dict)
    for run, results in runs.items():
        for task, graded in results.items():
            by_task[task][run] = graded
    colours = {run: f"C{i}" for i, run in enumerate(runs)}
    losses = by_task.pop("perplexity", {})
    lengths = [(task, each) for task, each in by_task.items() if any(map(_by_length, each.values()))]
    needles = [
        (f"{task}: {run}", graded)
        for task, each in by_task.items()
        for run, graded in each.items()
        if graded.task.suite == "probes" and graded.lines
    ]
    pictures: list[tuple[str, Sequence[tuple[str, Any]], Callable[[Any, Any], None]]] = [
        ("score_by_length.png", lengths, lambda axes, each: _draw_lengths(axes, each, colours)),
        ("needle_map.png", needles, _draw_needles),
        (
            "perplexity.png",
            [("perplexity by position", losses)] * bool(losses),
            lambda axes, each: _draw_losses(axes, each, colours),
        ),
    ]
    try:
        return [save_panels(folder / name, panels, draw) for name, panels, draw in pictures if panels]
    except (LookupError, TypeError, OverflowError) as error:
        raise ValueError(f"a prediction's length, depth or loss_by_position cannot be drawn ({error!r})") from error


def save_panels(path: Path, panels: Sequence[tuple[str, Any]], draw: Callable[[Any, Any], None]) -> Path:
    columns = min(len(panels), 2 if len(panels) == 4 else 3)
    rows = math.ceil(len(panels) / columns)
    with require("matplotlib", "eval").rc_context({"text.parse_math": False}):  # A run's name stays text.
        size = (max(4.6 * columns, 6.5), 3.6 * rows)
        figure = require("matplotlib.figure", "eval").Figure(figsize=size, layout="constrained")
        for i, (title, data) in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, i)
            axes.set_title(title, fontsize=11)
            draw(axes, data)
        with replacing(path) as temporary:
            figure.savefig(temporary, format="png", dpi=110)
    return path


def label_log_axis(axis: Any, ticks: Sequence[float]) -> None:
    axis.set_ticks(ticks, [f"{tick / 1024:g}K" if tick % 1024 == 0 else f"{tick:,g}" for tick in ticks])
    axis.set_ticks([], minor=True)


def _by_length(graded: Graded) -> dict[int, list[float]]:
    """Probes have set lengths; the others go to the nearest power of two."""
    groups = defaultdict(list)
    for line, score in zip(graded.lines, graded.scores, strict=True):
        length = line.get("length") if isinstance(line.get("length"), int) else line.get("token_length")
        if isinstance(length, int) and length > 0:
            groups[length if graded.task.suite == "probes" else 2 ** round(math.log2(length))].append(score)
    return dict(sorted(groups.items()))


def _draw_lengths(axes: Any, runs: dict[str, Graded], colours: dict[str, str]) -> None:
    ticks: set[int] = set()
    for i, (run, graded) in enumerate(runs.items()):
        groups = _by_length(graded)
        ticks |= groups.keys()
        means = [100 * fmean(scores) for scores in groups.values()]
        axes.plot(
            list(groups), means, marker="os^Dv"[i % 5], fillstyle="none", color=colours[run], label=run, clip_on=False
        )
    unit = "tokens" if next(iter(runs.values())).task.suite in ("probes", "longbench_v2") else "words or characters"
    axes.set(xscale="log", xlabel=f"length ({unit})", ylabel="score")
    axes.set_ylim(bottom=0)
    label_log_axis(axes.xaxis, sorted(ticks))
    axes.legend(fontsize=8)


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


def _draw_losses(axes: Any, runs: dict[str, Graded], colours: dict[str, str]) -> None:
    for run, graded in runs.items():
        for line in graded.lines:
            positions, losses = zip(*line["loss_by_position"], strict=True)
            axes.plot(positions, [math.exp(loss) for loss in losses], marker=".", color=colours[run], label=run)
    axes.set(yscale="log", xlabel="position (tokens)", ylabel="perplexity")
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.yaxis.set_minor_formatter("")
    axes.grid(alpha=0.3, which="both")
    axes.legend()

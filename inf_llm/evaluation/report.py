"""Runs side by side, as a table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from .grading import Graded

Runs = Mapping[str, Mapping[str, Graded]]

_RESAMPLES = 2000


def interval(scores: Sequence[float]) -> tuple[float, float]:
    """A seeded 95% percentile bootstrap of the mean, in percent."""
    rng, values = np.random.default_rng(0), np.asarray(scores)
    means = [rng.choice(values, len(values)).mean() for _ in range(_RESAMPLES)]
    low, high = 100 * np.percentile(means, [2.5, 97.5])
    return float(low), float(high)


def table(runs: Runs) -> str:
    """Markdown: a row for each task and each of its groups, and a column for each run."""
    rows = [["task", *runs]]
    for task in dict.fromkeys(task for results in runs.values() for task in results):
        graded = [results.get(task) for results in runs.values()]
        rows.append([task, *map(_cell, graded)])
        for group in dict.fromkeys(group for each in graded if each for group in each.groups):
            scores = [each.groups.get(group) if each else None for each in graded]
            rows.append([f"{task} {group}", *("-" if score is None else f"{score:.2f}" for score in scores)])
    rows.append(
        ["prompts", *(", ".join(sorted({each.prompts for each in results.values()})) for results in runs.values())]
    )
    rows = [[" ".join(cell.split()).replace("|", "\\|").replace("<", "\\<") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows) + "\n"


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
    spread = " [{:.1f}, {:.1f}]".format(*interval(graded.scores)) if count > 1 else ""
    return ("-" if graded.score is None else f"{graded.score:.2f}") + f"{spread} ({', '.join(notes)})"

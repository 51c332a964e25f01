"""How far a mean of scores can be trusted.

This is a Bayesian bootstrap, with half a record more at each end of the scale. For scores of 0 and 1 it gives the
Jeffreys interval. A plain bootstrap would claim certainty whenever a few records all score alike.
"""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_DRAWS = 4000


class Estimate(NamedTuple):
    """In percent. Fewer than two records give no interval."""

    value: float | None = None
    low: float | None = None
    high: float | None = None

    def written(self, sign: str = "") -> str:
        if self.value is None:
            return "-"
        if self.low is None:
            return f"{self.value:{sign}.2f}"
        return f"{self.value:{sign}.2f} [{self.low:{sign}.1f}, {self.high:{sign}.1f}]"

    @property
    def margins(self) -> tuple[float, float]:
        """Below and above the value."""
        if self.value is None or self.low is None or self.high is None:
            return 0, 0
        return self.value - self.low, self.high - self.value


def estimate(*tasks: Sequence[float], least: float = 0) -> Estimate:
    """The mean of the tasks' means, with a seeded 95% interval. Scores run from `least` to 1."""
    if not (tasks and all(tasks)):
        return Estimate()
    value = round(100 * fmean(map(fmean, tasks)), 2)
    if min(map(len, tasks)) < 2:
        return Estimate(value)
    rng = np.random.default_rng(0)
    means = np.mean([_draws(scores, least, rng) for scores in tasks], 0)
    low, high = np.percentile(100 * means, [2.5, 97.5]).round(2).tolist()
    return Estimate(value, min(low, value), max(high, value))


def estimate_difference(own: Sequence[Sequence[float]], other: Sequence[Sequence[float]]) -> Estimate:
    """For tasks whose records are paired."""
    pairs = zip(own, other, strict=True)
    return estimate(*(np.subtract(*pair).tolist() for pair in pairs), least=-1)


def _draws(scores: Sequence[float], least: float, rng: np.random.Generator) -> NDArray[np.float64]:
    values, counts = np.unique(scores, return_counts=True)
    draws: NDArray[np.float64] = rng.dirichlet([*counts, 0.5, 0.5], _DRAWS) @ np.array([*values, least, 1])
    return draws

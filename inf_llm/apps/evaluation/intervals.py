"""How far a mean of scores can be trusted, by SciPy's methods.

Answers that are right or wrong get a Bayesian bootstrap, with half a record more at each end of the scale. For one task
that is the Jeffreys interval. A plain bootstrap would claim certainty whenever a few records all score alike. Finer
scores get the plain one, since a record at an end of the scale would swamp their small differences.
"""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_DRAWS = 4000

Draws = NDArray[np.float64]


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
        """Below and above the value. With no interval, it might lie anywhere on the scale."""
        if self.value is None:
            return 0, 0
        if self.low is None or self.high is None:
            return self.value, 100 - self.value
        return self.value - self.low, self.high - self.value


def estimate(*tasks: Sequence[float], least: float = 0) -> Estimate:
    """The mean of the tasks' means, with a seeded 95% interval. Scores run from `least` to 1."""
    if not (tasks and all(tasks)):
        return Estimate()
    value = round(100 * fmean(map(fmean, tasks)), 2)
    if min(map(len, tasks)) < 2:
        return Estimate(value)
    rng = np.random.default_rng(0)
    means = np.mean([_draws(scores, least, 0.5 / len(tasks), rng) for scores in tasks], 0)
    low, high = np.percentile(100 * means, [2.5, 97.5]).round(2).tolist()
    return Estimate(value, min(low, value), max(high, value))


def estimate_difference(own: Sequence[Sequence[float]], other: Sequence[Sequence[float]]) -> Estimate:
    """For tasks whose records are paired."""
    pairs = zip(own, other, strict=True)
    return estimate(*(np.subtract(*pair).tolist() for pair in pairs), least=-1)


def _draws(scores: Sequence[float], least: float, prior: float, rng: np.random.Generator) -> Draws:
    """Of one task's mean. `prior` is its share of the half record."""
    from scipy import stats

    values, counts = np.unique(scores, return_counts=True)
    if np.isin(values, (-1, 0, 1)).all():
        weights = stats.dirichlet([*counts, prior, prior]).rvs(_DRAWS, rng)
        return np.asarray(weights @ np.array([*values, least, 1]))
    resampled = stats.bootstrap((scores,), np.mean, n_resamples=_DRAWS, batch=100, method="percentile", rng=rng)
    return np.asarray(resampled.bootstrap_distribution)

"""A 95% confidence interval for a change in median, allowing for correlated steps and run-to-run noise."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Runs = Sequence[Sequence[float]]  # [run][step]

_RESAMPLES = 1000
_MAX_STEPS = 5000  # beyond this, consecutive steps are first merged into their median
_STUDENT_95 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)  # by degrees of freedom


class MedianChange(NamedTuple):
    before: float
    after: float
    low: float
    high: float

    @property
    def delta(self) -> float:
        return self.after - self.before


def change_in_median(before: Runs, after: Runs) -> MedianChange:
    """An arm's value is the mean of its runs' medians.

    A moving-block bootstrap covers the noise within runs. With two runs or more in each arm, the interval is also
    at least as wide as Student's t interval over the runs' medians, which covers noise between runs.
    """
    rng = np.random.default_rng(0)  # the same files get the same verdict
    first, second = (np.array([np.median(run) for run in runs]) for runs in (before, after))
    draws = [np.mean([_resampled_medians(run, rng) for run in runs], axis=0) for runs in (before, after)]
    low, high = np.percentile(draws[1] - draws[0], [2.5, 97.5])
    if min(len(first), len(second)) > 1:
        standard_error = math.sqrt(first.var(ddof=1) / len(first) + second.var(ddof=1) / len(second))
        degrees = min(len(first) + len(second) - 2, len(_STUDENT_95))
        delta, half_width = second.mean() - first.mean(), _STUDENT_95[degrees - 1] * standard_error
        low, high = min(low, delta - half_width), max(high, delta + half_width)
    return MedianChange(float(first.mean()), float(second.mean()), float(low), float(high))


def _resampled_medians(run: Sequence[float], rng: np.random.Generator) -> NDArray[np.float64]:
    steps, merged = np.array(run), math.ceil(len(run) / _MAX_STEPS)
    values = np.median(steps[: len(steps) // merged * merged].reshape(-1, merged), axis=1)
    block = math.isqrt(len(values))
    starts = rng.integers(len(values), size=(_RESAMPLES, math.ceil(len(values) / block), 1))
    picks = (starts + np.arange(block)).reshape(_RESAMPLES, -1)[:, : len(values)] % len(values)
    return np.median(values[picks], axis=1) - np.median(values) + np.median(steps)

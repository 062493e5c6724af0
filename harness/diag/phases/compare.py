"""Decides whether B is faster than A, from a 95% confidence interval for each rank's median step time."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.diag.phases import arms
from harness.diag.phases.arms import Arm
from harness.diag.phases.summary import POOLED, Series
from harness.errors import UserError, nearest
from harness.intervals import student_95

Runs = Sequence[Sequence[float]]  # [run][step]

_RESAMPLES = 1000
_MAX_STEPS = 5000  # beyond this, consecutive steps are first merged into their median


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
        degrees = len(first) + len(second) - 2
        delta, half_width = second.mean() - first.mean(), student_95(degrees) * standard_error
        low, high = min(low, delta - half_width), max(high, delta + half_width)
    return MedianChange(float(first.mean()), float(second.mean()), float(low), float(high))


def _resampled_medians(run: Sequence[float], rng: np.random.Generator) -> NDArray[np.float64]:
    steps, merged = np.array(run), math.ceil(len(run) / _MAX_STEPS)
    values = np.median(steps[: len(steps) // merged * merged].reshape(-1, merged), axis=1)
    block = math.isqrt(len(values))
    starts = rng.integers(len(values), size=(_RESAMPLES, math.ceil(len(values) / block), 1))
    picks = (starts + np.arange(block)).reshape(_RESAMPLES, -1)[:, : len(values)] % len(values)
    return np.median(values[picks], axis=1) - np.median(values) + np.median(steps)


FORMAT_VERSION = 1
FASTER, SLOWER, NO_CHANGE, NOT_COMPARABLE = "faster", "slower", "no detectable change", "not comparable"

# The fraction of a step that a change must exceed. It is larger for one pair, where run-to-run noise is unknown.
MARGIN_OF_ONE_PAIR, MARGIN_OF_REPEATS = 0.05, 0.02
_MIN_STEPS = 3


def compare(
    a: Arm, b: Arm, *, margin: float | None = None, control: str | None = None, force: bool = False
) -> dict[str, Any]:
    """`control` names a phase that the change should not have touched."""
    repeated = min(len(a), len(b)) > 1
    margin = (MARGIN_OF_REPEATS if repeated else MARGIN_OF_ONE_PAIR) if margin is None else margin
    objections = list(arms.objections([*a, *b]))
    per_rank = {}
    for rank in a[0].summary.series:
        if all(rank in run.summary.series and run.summary.series[rank].totals for run in (*a, *b)):
            before, after = ([run.summary.series[rank] for run in arm] for arm in (a, b))
            per_rank[rank] = _compare_rank(before, after, margin)
            if control and (moved := _control_change(before, after, control, margin)):
                objections.append(("the control phase moved", f"{control} is {moved} on rank {rank}"))
    if not per_rank:
        objections.append(("no rank has whole groups in every log", "see `harness phases`"))

    # Ranks synchronise every step, so B is slower if any rank is, and faster only if all are.
    verdicts = {result["verdict"] for result in per_rank.values()}
    verdict = SLOWER if SLOWER in verdicts else FASTER if verdicts == {FASTER} else NO_CHANGE
    worst = max(per_rank.values(), key=lambda result: result["median_delta_ms"], default={})
    return {
        "version": FORMAT_VERSION,
        "verdict": NOT_COMPARABLE if not per_rank or (objections and not force) else verdict,
        "comparable": not objections,
        "reason": objections[0][0] if objections else None,
        "objections": [f"{reason}: {evidence}" for reason, evidence in objections],
        "a": [str(run.summary.log.path) for run in a],
        "b": [str(run.summary.log.path) for run in b],
        "margin": margin,
        **{key: worst.get(key) for key in ("median_delta_ms", "interval_ms", "min_of_sums_delta_ms")},
        "pooled": POOLED in per_rank,
        "per_rank": per_rank,
        "config_difference": arms.differences(a, b),
        "notes": list(_notes(a, b, per_rank)),
    }


def _compare_rank(a: list[Series], b: list[Series], margin: float) -> dict[str, Any]:
    before, after = [run.totals for run in a], [run.totals for run in b]
    # A minimum keeps falling as steps are added, so it compares only between equal counts.
    equal_counts = sum(map(len, before)) == sum(map(len, after))
    phases = {}
    for name in _shared_phases(a, b):
        first, second = (statistics.mean(statistics.median(run.phases[name]) for run in arm) for arm in (a, b))
        phases[name] = {"a": first, "b": second, "delta": second - first}
    return {
        **_compare_medians(before, after, margin),
        "min_of_sums_delta_ms": min(map(min, after)) - min(map(min, before)) if equal_counts else None,
        "phases_ms": phases,
    }


def _compare_medians(before: Runs, after: Runs, margin: float) -> dict[str, Any]:
    change = change_in_median(before, after)
    pairs = [statistics.median(new) - statistics.median(old) for old, new in zip(before, after, strict=False)]
    steps = min(map(len, (*before, *after)))
    verdict = NO_CHANGE
    if steps >= _MIN_STEPS and change.low > margin * change.before and min(pairs) > 0:
        verdict = SLOWER
    if steps >= _MIN_STEPS and change.high < -margin * change.before and max(pairs) < 0:
        verdict = FASTER
    return {
        "verdict": verdict,
        "a_median_ms": change.before,
        "b_median_ms": change.after,
        "median_delta_ms": change.delta,
        "interval_ms": [change.low, change.high],
        "pair_deltas_ms": pairs,
        "fewest_steps": steps,
    }


def _control_change(a: list[Series], b: list[Series], control: str, margin: float) -> str | None:
    shared = _shared_phases(a, b)
    if control not in shared:
        hint = f"Did you mean {nearest(control, shared)}?" if shared else "They have none in common."
        raise UserError(f"--control {control} is not a phase of every log. {hint}")
    before, after = ([run.phases[control] for run in arm] for arm in (a, b))
    verdict = _compare_medians(before, after, margin)["verdict"]
    return None if verdict == NO_CHANGE else verdict


def _shared_phases(a: list[Series], b: list[Series]) -> list[str]:
    return [name for name in a[0].phases if all(name in run.phases for run in (*a, *b))]


def _notes(a: Arm, b: Arm, per_rank: dict[str, Any]) -> Iterator[str]:
    if min(len(a), len(b)) == 1:
        yield "One pair covers the noise within runs only. Run A B A B and compare A1 A2 --vs B1 B2."
    if len(a) != len(b):
        yield f"The arms have {len(a)} and {len(b)} runs. All count, but signs are checked only in pairs, in order."
    if arms.ran_one_after_the_other(a, b):
        yield "One arm ran entirely before the other, so machine drift would look like a change. Alternate them."
    if POOLED in per_rank:
        yield "These lines name no rank, so ranks are pooled, and the median may describe none of them."
    if any(result["fewest_steps"] < _MIN_STEPS for result in per_rank.values()):
        yield f"A run has fewer than {_MIN_STEPS} warm steps, which is too few to detect anything."
    for run in (*a, *b):
        yield from (f"{run.summary.log.path}: {warning}" for warning in run.summary.facts["warnings"])

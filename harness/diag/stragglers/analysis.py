"""Which rank is slow, and why: a pure function of recorded timings.

A slow rank makes its peers wait, so time spent waiting for other ranks is left out of a rank's score. Each cause
is tested separately, against the other ranks in the same step.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Grid = NDArray[np.float64]  # [ranks, steps]

_FALSE_ALARM_RATE = 0.01  # per window and cause, over all ranks
_SPIKE_SHARE_OF_STEP = 0.25
_SIGMA_PER_MAD = 1.4826  # turns a median absolute deviation into a standard deviation
_SPIKE_SIGMAS = 5
_SLOPE_SIGMAS = 3
_MIN_SPIKES = 3
_SPIKES_SHARE_OF_WINDOW = 0.05
_SPIKES_TIMES_PEERS = 3
_WORK_SPREAD_FOR_A_SLOPE = 1.2
_MAX_RANKS_LEAVE_ONE_OUT = 32  # up to this many ranks, each gets a leave-one-out fit; above, one fit serves all


@dataclass(frozen=True)
class Window:
    """Timings in seconds, and `work` in the loss's own unit."""

    data: Grid
    compute: Grid
    gc: Grid
    wait: Grid
    other: Grid
    work: Grid

    @property
    def slowest_busy(self) -> NDArray[np.float64]:
        """[steps]: what each step would take if communication were free."""
        return (self.data + self.compute + self.gc).max(axis=0)

    @property
    def transfer(self) -> NDArray[np.float64]:
        """[steps]: the time in collectives after the last rank has arrived, which is that rank's wait."""
        return self.wait.min(axis=0)


@dataclass(frozen=True)
class Suspect:
    rank: int
    cause: str  # device, work, data, gc or link
    pattern: str  # persistent or intermittent
    excess_ms: float  # per step
    share: float  # of a typical step


def steps_for_significance(steps: int, ranks: int) -> int | None:
    """Sign test: in how many steps a rank must be slower than its peers. None if the window is too short."""
    needed, tail = None, 0.0
    for count in range(steps, -1, -1):
        log_binomial = math.lgamma(steps + 1) - math.lgamma(count + 1) - math.lgamma(steps - count + 1)
        tail += math.exp(log_binomial - steps * math.log(2))
        if tail > _FALSE_ALARM_RATE / ranks:
            break
        needed = count
    return needed


def find_suspects(window: Window, threshold: float) -> list[Suspect]:
    """`threshold` is the fraction of a typical step by which a rank must be consistently slower than its peers."""
    ranks, steps = window.compute.shape
    needed = steps_for_significance(steps, ranks)
    if ranks == 1 or needed is None:
        return []
    typical_step = float(np.median(window.slowest_busy))
    suspects = []
    for cause, (excess, times) in _excesses(window).items():
        usual = np.median(excess, axis=1)
        persistent = (usual >= threshold * typical_step) & ((excess > 0).sum(axis=1) >= needed)

        noise = _SPIKE_SIGMAS * _SIGMA_PER_MAD * np.median(np.abs(times - np.median(times)))
        spikes = excess > max(_SPIKE_SHARE_OF_STEP * typical_step, noise)
        lost = (excess * spikes).sum(axis=1)
        intermittent = (
            (spikes.sum(axis=1) >= _MIN_SPIKES)
            & (lost >= _SPIKES_SHARE_OF_WINDOW * window.slowest_busy.sum())
            & (lost >= _SPIKES_TIMES_PEERS * peers_median(lost[:, None])[:, 0])
        )
        for rank in np.flatnonzero(persistent | intermittent).tolist():
            pattern, seconds = ("persistent", usual[rank]) if persistent[rank] else ("intermittent", lost[rank] / steps)
            suspects.append(Suspect(rank, cause, pattern, float(1000 * seconds), float(seconds / typical_step)))
    return sorted(suspects, key=lambda suspect: -suspect.share)


def peers_median(values: Grid) -> Grid:
    """For each rank and step, the median over all other ranks. One sort serves every rank."""
    order = values.argsort(axis=0)
    ordered, place = np.take_along_axis(values, order, axis=0), order.argsort(axis=0)
    peers = len(values) - 1
    low, high = (
        np.where(place > middle, ordered[middle], ordered[middle + 1]) for middle in ((peers - 1) // 2, peers // 2)
    )
    return (low + high) / 2


def _excesses(window: Window) -> dict[str, tuple[Grid, Grid]]:
    """Per cause: each rank's time in excess of its peers', and the raw times."""
    ranks = len(window.compute)
    if ranks > _MAX_RANKS_LEAVE_ONE_OUT:
        expected = _expected_compute(window, np.ones(ranks, np.bool_))
        work = expected - peers_median(expected)
        device = window.compute - expected - peers_median(window.compute - expected)
    else:
        expected, work, device = (np.empty_like(window.compute) for _ in range(3))
        for rank in range(ranks):
            peers = np.arange(ranks) != rank
            fitted = _expected_compute(window, peers)
            unexplained = window.compute - fitted
            expected[rank] = fitted[rank]
            work[rank] = fitted[rank] - np.median(fitted[peers], axis=0)
            device[rank] = unexplained[rank] - np.median(unexplained[peers], axis=0)
    # The fit can overestimate: cap the excess at the measured one, and count it only where the rank had more work.
    work = np.minimum(work, window.compute - peers_median(window.compute))
    work = np.where(window.work > peers_median(window.work), work, np.minimum(work, 0))
    return {
        "device": (device, window.compute - expected),
        "work": (work, expected),
        "data": (window.data - peers_median(window.data), window.data),
        "gc": (window.gc - peers_median(window.gc), window.gc),
    }


def _expected_compute(window: Window, peers: NDArray[np.bool_]) -> Grid:
    """Predict every rank's compute time from its work, by a linear fit (with a fixed cost) to `peers`."""
    order = window.work[peers].ravel().argsort(kind="stable")
    work, compute = window.work[peers].ravel()[order], window.compute[peers].ravel()[order]
    third = max(1, len(work) // 3)
    light, heavy = np.median(work[:third]), np.median(work[-third:])
    if heavy > light and heavy >= _WORK_SPREAD_FOR_A_SLOPE * light:
        slope = max(0.0, (np.median(compute[-third:]) - np.median(compute[:third])) / (heavy - light))
        fixed, median_work = np.median(compute - slope * work), np.median(work)
        # Add the slope's uncertainty, so that extrapolating to very different work does not flag the device.
        scatter = _SIGMA_PER_MAD * np.median(np.abs(compute - fixed - slope * work))
        slope_error = _SLOPE_SIGMAS * scatter * math.sqrt(math.pi / third) / (heavy - light)
        return fixed + slope * window.work + slope_error * np.abs(window.work - median_work)
    if np.median(work) == 0:  # idle peers give no rate, so attribute all the time to work
        return np.where(window.work > 0, window.compute, np.median(compute))
    return np.median(compute) * np.maximum(1, window.work / np.median(work))

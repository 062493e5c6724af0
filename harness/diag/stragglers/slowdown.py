"""How slow each rank is when the shares are uneven, and a lighter load hides it. Pure functions of the timings."""

import statistics
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.diag.stragglers.analysis import Grid, Window

PerRank = NDArray[np.float64]

_TYPICAL = 0.9  # the quantile at which times are clipped, so that one long stall moves no share
_WAITS_FOR_DATA = 0.05  # fraction of a step
_TINY = 1e-9


class Loading(NamedTuple):
    dealt: Grid  # the length of a rank's examples, over the mean rank's
    seconds: Grid  # that its loader spent on them


class Speeds(NamedTuple):
    slowdown: PerRank  # its time for a full share, over a healthy rank's
    capacity: PerRank  # the fraction of a full share that it would finish in a healthy rank's time
    window: Window  # the timings, as if every rank had had a full share


class SpeedTracker:
    """A step has fixed costs, so time over load would call any lightly loaded rank slow.

    A rank's slowdown is therefore measured while it has a full share. The first window after a change of shares gives
    the ratio of times that goes with that slowdown, and later windows scale it.
    """

    def __init__(self, ranks: int) -> None:
        self._shares = np.ones(ranks)
        self._part = np.ones(ranks)  # of a full share, as measured
        self._slowdown = np.ones(ranks)  # of computing alone
        self._scale = np.ones(ranks)  # from the measured ratio of times to the slowdown

    def update(self, window: Window, loading: Loading, shares: list[float] | None) -> Speeds:
        now = np.ones(len(self._shares)) if shares is None else np.array(shares)
        is_full = now == now.max()
        compute, dealt = _typical(window.compute), _typical(loading.dealt)
        healthy = max(float(statistics.median_low(compute[is_full])), _TINY)
        ratio = np.maximum(compute / healthy, _TINY)
        part = np.where(is_full, 1.0, np.clip(dealt / max(np.median(dealt[is_full]), _TINY), 0.01, 1))
        if not np.array_equal(now, self._shares):
            bounds = np.sort([self._scale, self._scale * self._part / part], axis=0)  # all time is fixed, or none is
            self._scale = np.clip(np.clip(self._slowdown / ratio, *bounds), 1, 1 / part)
        self._shares, self._part, self._slowdown = now, part, self._scale * ratio

        # A loader has the whole step in which to prepare the next. A rank that waits for it has used all of that.
        communication = float(np.median(window.transfer))
        step, late = healthy + communication, np.median(window.data, axis=1)
        load = _typical(loading.seconds)
        load = np.where(late > _WAITS_FOR_DATA * step, np.maximum(load, step + late), load)
        would_wait = np.where(is_full, 0, load / part - step)
        full = replace(
            window,
            compute=window.compute * self._scale[:, None],
            data=np.maximum(window.data, would_wait[:, None]),
            work=window.work / part[:, None],
        )
        needed = np.maximum(ratio, load / step)
        return Speeds(np.maximum(self._slowdown, load / part / step), part / needed, full)


def _typical(values: Grid) -> PerRank:
    highest = np.sort(values, axis=1)[:, [int(_TYPICAL * (values.shape[1] - 1))]]
    return np.minimum(values, highest).mean(axis=1)

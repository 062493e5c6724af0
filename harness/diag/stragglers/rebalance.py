"""Chooses the ranks' shares from straggler reports."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.diag.stragglers.report import TIMES
from harness.diag.stragglers.slowdown import PerRank

_MIN_SHARE = 0.05  # of a full share
_CHANGE = 0.2  # a share moves if one window asks for this relative change, or the mean of n for that over n's root
_WINDOWS = 8  # the largest n
_RECOVERED_FRACTION = 0.2  # a rank has recovered once this fraction of its worst slowdown is left, on a log scale
_MARGIN = 0.1  # by which a lone slow rank is dealt too little: that costs its many peers almost nothing
_TRIAL_WINDOWS = 2  # uneven shares must make one of so many windows faster
_RETRY = 1.5  # or they are tried again only once the slowdown is this many times as large, or has been gone


class Deal(NamedTuple):
    shares: list[float]  # fractions of a step's load
    gave_up: bool = False  # they are equal again, since uneven ones gained nothing


class _Trial(NamedTuple):
    ms_per_work: float  # with equal shares
    slowdown: float
    windows: int = 0


class Rebalancer:
    """Healthy ranks all have a full share. Only a confirmed straggler gets less, and only until it recovers.

    Uneven shares can cost the fast ranks one more micro-batch, which under FSDP or with rows of a fixed length may
    outweigh the gain. So they are kept only if a trial shows a gain.
    """

    def __init__(self, ranks: int, threshold: float, causes: Sequence[str]) -> None:
        self._recovered = 1 + threshold / 2  # below what confirms a straggler, for hysteresis
        self._causes = causes
        self._parts = np.ones(ranks)  # of a full share
        self._worst = np.ones(ranks)  # slowdown, since a rank last had a full share
        self._asked = np.full((_WINDOWS, ranks), np.nan)  # logs of parts, by the last windows, the newest first
        self._trial: _Trial | None = None
        self._failed_at = 0.0  # the slowdown at which a trial failed

    def next_deal(self, report: dict[str, Any]) -> Deal | None:
        """None keeps the present shares."""
        if not report["judged"]:
            return None
        rows = report["ranks"]
        slowdown, capacity = (np.array([row[name] for row in rows]) for name in ("slowdown", "capacity"))
        ms_per_work = sum(rows[0][f"{name}_ms"] for name in TIMES) / (sum(row["work"] for row in rows) or 1)
        if self._trial_fails(ms_per_work, slowdown.max()):
            self._failed_at = slowdown.max()
            return self._move_to(np.ones(len(rows)))._replace(gave_up=True)
        self._failed_at *= bool(report["suspects"])
        if slowdown.max() < _RETRY * self._failed_at:
            return None

        is_slow = self._parts < 1
        for straggler in report["stragglers"]:
            is_slow[straggler["rank"]] |= straggler["cause"] in self._causes and straggler["pattern"] == "persistent"
        self._worst = np.where(self._parts < 1, np.maximum(self._worst, slowdown), slowdown)
        is_slow &= slowdown >= np.maximum(self._recovered, self._worst**_RECOVERED_FRACTION)
        margin = _MARGIN * max(0.0, 1 - 2 * float(is_slow.mean()))
        wanted = np.where(is_slow, np.clip(capacity * (1 - margin), _MIN_SHARE, 1), 1)
        parts = self._smoothed(wanted, toggles=is_slow != (self._parts < 1))
        if np.array_equal(parts, self._parts):
            return None
        if self._parts.min() == 1:
            self._trial = _Trial(ms_per_work, slowdown.max())
        return self._move_to(parts)

    def _trial_fails(self, ms_per_work: float, slowdown: float) -> bool:
        trial, self._trial = self._trial, None
        if (
            trial is None
            or ms_per_work < trial.ms_per_work * max(1, slowdown / trial.slowdown)
            or self._parts.min() == 1
        ):
            return False
        if trial.windows + 1 < _TRIAL_WINDOWS:
            self._trial = trial._replace(windows=trial.windows + 1)
        return self._trial is None

    def _smoothed(self, wanted: PerRank, toggles: NDArray[np.bool_]) -> PerRank:
        """A large change is made at once. A small one waits until enough windows show that it is no noise."""
        is_large = toggles | (np.abs(np.log(wanted / self._parts)) >= _CHANGE)
        self._asked = np.vstack([np.log(wanted), np.where(is_large, np.nan, self._asked[:-1])])
        mean, count = np.nanmean(self._asked, axis=0), np.isfinite(self._asked).sum(axis=0)
        is_clear = np.abs(mean - np.log(self._parts)) >= _CHANGE / np.sqrt(count)
        self._asked[:, is_large & (wanted < 1)] = np.nan  # with fixed costs, what a rank can do depends on its share
        return np.where(is_large | is_clear, np.exp(mean), self._parts)

    def _move_to(self, parts: PerRank) -> Deal:
        self._parts = parts / parts.max()
        return Deal([float(f"{share:.4g}") for share in self._parts / self._parts.sum()])

"""Chooses the ranks' shares from straggler reports."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from harness.diag.stragglers.report import TIMES
from harness.diag.stragglers.slowdown import PerRank

_LEAST = 0.05  # of a full share
_CHANGE = 0.15  # a share moves if one window asks for this relative change, two in a row for half of it, and so on
_WINDOWS, _WINDOWS_BACK = 4, 2  # the most that count, for a move in the share's last direction and against it
_MARGIN = 0.1  # by which a lone slow rank is dealt too little: that costs its many peers almost nothing
_TRIAL_WINDOWS = 2  # uneven shares must make one of so many windows faster
_RETRY = 1.5  # or they are tried again only once the slowdown is this many times as large, or has been gone


class Deal(NamedTuple):
    shares: list[float]  # fractions of a step's load
    gave_up: bool = False  # they are equal again, since uneven ones gained nothing


class _Trial(NamedTuple):
    pace: float  # milliseconds per unit of work, with equal shares
    slowdown: float
    windows: int = 0


class Rebalancer:
    """Healthy ranks all have a full share. Only a confirmed straggler gets less, and only until it recovers.

    Uneven shares can cost the fast ranks one more micro-batch, which under FSDP or with rows of a fixed length may
    outweigh the gain. So they are first on trial.
    """

    def __init__(self, ranks: int, threshold: float, causes: Sequence[str]) -> None:
        self._recovered = 1 + threshold / 2  # below what confirms a straggler, so that a rank does not come and go
        self._causes = causes
        self._parts = np.ones(ranks)  # of a full share
        self._directions = np.zeros(ranks)
        self._asked = np.zeros((_WINDOWS, ranks))  # log changes, by the last windows since a move, the newest first
        self._trial: _Trial | None = None
        self._futile = 0.0  # the slowdown at which a trial failed

    def next_deal(self, report: dict[str, Any]) -> Deal | None:
        """None keeps the present shares."""
        if not report["judged"]:
            return None
        rows = report["ranks"]
        slowdown, capacity = (np.array([row[name] for row in rows]) for name in ("slowdown", "capacity"))
        pace = sum(rows[0][f"{name}_ms"] for name in TIMES) / (sum(row["work"] for row in rows) or 1)
        if self._trial_fails(pace, slowdown.max()):
            self._futile = slowdown.max()
            return self._move_to(np.ones(len(rows)))._replace(gave_up=True)
        self._futile *= slowdown.max() >= self._recovered
        if slowdown.max() < _RETRY * self._futile:
            return None

        is_slow = self._parts < 1
        for straggler in report["stragglers"]:
            is_slow[straggler["rank"]] |= straggler["cause"] in self._causes and straggler["pattern"] == "persistent"
        is_slow &= slowdown >= self._recovered
        margin = _MARGIN * max(0.0, 1 - 2 * float(is_slow.mean()))
        wanted = np.where(is_slow, np.clip(capacity * (1 - margin), _LEAST, 1), 1)
        self._asked = np.vstack([np.log(wanted / self._parts), self._asked[:-1]])
        change = np.where(is_slow == (self._parts < 1), self._agreed_change(), self._asked[0])
        if not change.any():
            return None
        if self._parts.min() == 1:
            self._trial = _Trial(pace, slowdown.max())
        return self._move_to(np.where(is_slow, np.clip(self._parts * np.exp(change), _LEAST, 1), 1))

    def _trial_fails(self, pace: float, slowdown: float) -> bool:
        trial, self._trial = self._trial, None
        if trial is None or pace < trial.pace * max(1, slowdown / trial.slowdown) or self._parts.min() == 1:
            return False
        if trial.windows + 1 < _TRIAL_WINDOWS:
            self._trial = trial._replace(windows=trial.windows + 1)
        return self._trial is None

    def _agreed_change(self) -> PerRank:
        """The mean change that the last windows ask for if it is more than noise, and otherwise 0."""
        direction, change = np.sign(self._asked[0]), np.zeros(len(self._parts))
        most = np.where(direction * self._directions < 0, _WINDOWS_BACK, _WINDOWS)
        for count in range(_WINDOWS, 0, -1):
            agree = ((self._asked[:count] * direction).min(axis=0) >= _CHANGE / count) & (count <= most)
            change = np.where(agree, self._asked[:count].mean(axis=0), change)
        return change

    def _move_to(self, parts: PerRank) -> Deal:
        change, self._parts = np.sign(parts - self._parts), parts / parts.max()
        self._directions = np.where(change, change, self._directions) * (self._parts < 1)
        self._asked[:, change != 0] = 0
        return Deal([float(f"{share:.4g}") for share in self._parts / self._parts.sum()])

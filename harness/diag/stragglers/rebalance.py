"""Chooses the ranks' shares from a straggler report."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LEAST = 0.05  # of a full share
_CHANGE = 0.15  # a share moves if one window asks for this relative change, two in a row for half of it, and so on
_WINDOWS, _WINDOWS_BACK = 4, 2  # the most that count, for a move in the share's last direction and against it
_MARGIN = 0.1  # by which a lone slow rank is dealt too little: that costs its many peers almost nothing


class Rebalancer:
    """Healthy ranks all have a full share. Only a confirmed straggler gets less, and only until it recovers."""

    def __init__(self, ranks: int, threshold: float, causes: Sequence[str]) -> None:
        self._recovered = 1 + threshold / 2  # below what confirms a straggler, so that a rank does not come and go
        self._causes = causes
        self._parts = np.ones(ranks)  # of a full share
        self._directions = np.zeros(ranks)
        self._asked = np.zeros((_WINDOWS, ranks))  # log changes, by the last windows since a move, the newest first

    def next_shares(self, report: dict[str, Any]) -> list[float] | None:
        """Fractions of a step's load, or None to keep the present ones."""
        if not report["judged"]:
            return None
        slowdown, capacity = (np.array([row[name] for row in report["ranks"]]) for name in ("slowdown", "capacity"))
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
        parts = np.where(is_slow, np.clip(self._parts * np.exp(change), _LEAST, 1), 1)
        self._parts = parts / parts.max()
        self._directions = np.where(change, np.sign(change), self._directions) * (self._parts < 1)
        self._asked[:, change != 0] = 0
        return [float(f"{share:.4g}") for share in self._parts / self._parts.sum()]

    def _agreed_change(self) -> NDArray[np.float64]:
        """Per rank, the mean change that the last windows ask for if it is more than noise, and otherwise 0."""
        direction, change = np.sign(self._asked[0]), np.zeros(len(self._parts))
        most = np.where(direction * self._directions < 0, _WINDOWS_BACK, _WINDOWS)
        for count in range(_WINDOWS, 0, -1):
            agree = ((self._asked[:count] * direction).min(axis=0) >= _CHANGE / count) & (count <= most)
            change = np.where(agree, self._asked[:count].mean(axis=0), change)
        return change

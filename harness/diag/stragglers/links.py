"""When to probe the links between ranks, and whose link a probe shows to be slow."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from harness.diag.stragglers.analysis import Suspect, Window, peers_median

Probe = Sequence[Sequence[float]]  # rows of sender, receiver and seconds

_SLOWER = 2.0  # times the other ranks' links
_WINDOWS_PER_RECHECK = 10


class ProbeSchedule:
    """Many healthy jobs communicate for long, so after a clean probe the next one waits until that time has grown."""

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self._healthy = -math.inf  # the least seconds of transfer since a clean probe
        self._waited = 0  # windows

    def is_due(self, window: Window) -> bool:
        if len(window.wait) < 2 or not window.wait.size:
            return False
        transfer, step = float(np.median(window.transfer)), float(np.median(window.slowest_busy))
        self._healthy, self._waited = min(self._healthy, transfer), self._waited + 1
        has_grown = transfer - self._healthy >= self._threshold * step
        return transfer >= self._threshold * step and (has_grown or self._waited >= _WINDOWS_PER_RECHECK)

    def record(self, window: Window, probe: Probe) -> None:
        is_clean = not slow_links(window, probe, self._threshold)
        self._healthy, self._waited = float(np.median(window.transfer)) if is_clean else -math.inf, 0


def slow_links(window: Window, probe: Probe, threshold: float) -> list[Suspect]:
    """A rank is blamed if it sends slowly to all of its partners, or receives slowly from both of two."""
    sent, received = defaultdict[int, list[float]](list), defaultdict[int, list[float]](list)
    for sender, receiver, seconds in probe:
        sent[int(sender)].append(seconds)
        received[int(receiver)].append(seconds)
    ranks = range(len(window.wait))
    times = np.array([[max(min(sent[rank]), min(received[rank]) * (len(received[rank]) > 1))] for rank in ranks])
    ratios = (times / peers_median(times))[:, 0]
    transfer, step = float(np.median(window.transfer)), float(np.median(window.slowest_busy))
    lost = transfer * (1 - 1 / ratios)
    return [
        Suspect(rank, "link", "persistent", float(1000 * lost[rank]), float(lost[rank] / (step + transfer)))
        for rank in ranks
        if ratios[rank] >= _SLOWER and lost[rank] >= threshold * step
    ]

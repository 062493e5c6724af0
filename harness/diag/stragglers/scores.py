"""Performance scores: a reference time divided by a rank's median, so 1 is best and 0.5 is twice as slow.

They exclude waiting, but ignore differences in work and have no significance test, so they never raise an alert.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.diag.config import ScoreThresholds

Medians = Mapping[str, Sequence[float | None]]  # section -> seconds per rank; None where a rank never ran it
_Times = NDArray[np.float64]

_SMALLEST_FLAGGED_LOSS = 0.02  # fraction of a step; a section of a few microseconds can double by chance
_SHARE_THAT_EXPLAINS = 0.5


class Scorer:
    def __init__(self, thresholds: ScoreThresholds) -> None:
        self._thresholds = thresholds
        self._best: dict[tuple[str, str], _Times] = {}

    def score(self, device: _Times, sections: Medians, step_seconds: float) -> dict[str, Any]:
        flagged: list[dict[str, Any]] = []
        timed = {("device", "device"): device}
        timed |= {("section", name): np.array(times, np.float64) for name, times in sections.items()}
        scores = {key: self._score(key, times, step_seconds, flagged) for key, times in timed.items()}
        by_section = {name: score for (kind, name), score in scores.items() if kind == "section"}
        return {"device": scores["device", "device"], "sections": by_section, "flagged": flagged}

    def _score(
        self, key: tuple[str, str], times: _Times, step_seconds: float, flagged: list[dict[str, Any]]
    ) -> dict[str, list[float | None]]:
        times = np.maximum(times, 1e-9)
        self._best[key] = np.fmin(self._best.get(key, times), times)
        references = {"individual": self._best[key]}
        if len(times) > 1:
            references["relative"] = np.full_like(times, times.min())  # unknown if any rank lacks the section
        result = {"median_ms": _rounded(1000 * times)}
        for kind, reference in references.items():
            score = reference / times
            low = score < getattr(self._thresholds, f"{key[0]}_{kind}")
            matters = times - reference >= _SMALLEST_FLAGGED_LOSS * step_seconds
            result[kind] = _rounded(score)
            flagged += [
                {"rank": rank, "kind": f"{key[0]}_{kind}", "name": key[1], "score": result[kind][rank]}
                for rank in np.flatnonzero(low & matters).tolist()
            ]
        return result


def slowest_section(rank: int, excess_seconds: float, sections: Medians) -> str | None:
    """The shortest (so innermost) section that accounts for at least half of `rank`'s excess time."""
    explaining = {}
    for name, medians in sections.items():
        times = np.nan_to_num(np.array(medians, np.float64))
        if times[rank] - np.median(np.delete(times, rank)) >= _SHARE_THAT_EXPLAINS * excess_seconds:
            explaining[name] = times[rank]
    return min(explaining, key=explaining.__getitem__, default=None)


def _rounded(values: _Times) -> list[float | None]:
    return [None if np.isnan(value) else value for value in values.round(3).tolist()]

"""The familiar scores: a reference time over a rank's own median, so 1 is best and 0.5 twice as slow.

They are taken without waiting, but they know nothing of work or chance, so they flag and never accuse.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.diag.config import ScoreThresholds

Medians = Mapping[str, Sequence[float | None]]  # section -> seconds per rank; None where a rank never ran it
_Times = NDArray[np.float64]

_SMALLEST_FLAGGED_LOSS = 0.02  # of a step: a section of microseconds may double by chance
_SHARE_THAT_EXPLAINS = 0.5


class Scorer:
    def __init__(self, thresholds: ScoreThresholds) -> None:
        self._thresholds = thresholds
        self._best: dict[tuple[str, str], _Times] = {}

    def score(self, device: _Times, sections: Medians, step_seconds: float) -> dict[str, Any]:
        flagged: list[dict[str, Any]] = []
        timed = {("device", "device"): device} | {("section", name): _times(own) for name, own in sections.items()}
        scores = {key: self._score(key, own, step_seconds, flagged) for key, own in timed.items()}
        by_section = {name: score for (kind, name), score in scores.items() if kind == "section"}
        return {"device": scores["device", "device"], "sections": by_section, "flagged": flagged}

    def _score(
        self, key: tuple[str, str], own: _Times, step_seconds: float, flagged: list[dict[str, Any]]
    ) -> dict[str, list[float | None]]:
        own = np.maximum(own, 1e-9)
        self._best[key] = np.fmin(self._best.get(key, own), own)
        references = {"individual": self._best[key]}
        if len(own) > 1:
            references["relative"] = np.full_like(own, own.min())  # unknown if any rank lacks the section
        result = {"median_ms": _listed(1000 * own)}
        for kind, reference in references.items():
            score = reference / own
            low = score < getattr(self._thresholds, f"{key[0]}_{kind}")
            matters = own - reference >= _SMALLEST_FLAGGED_LOSS * step_seconds
            result[kind] = _listed(score)
            flagged += [
                {"rank": rank, "kind": f"{key[0]}_{kind}", "name": key[1], "score": result[kind][rank]}
                for rank in np.flatnonzero(low & matters).tolist()
            ]
        return result


def section_behind(rank: int, excess_seconds: float, sections: Medians) -> str | None:
    """The shortest, and so innermost, section in which `rank` loses most of its excess."""
    explaining = {}
    for name, medians in sections.items():
        times = np.nan_to_num(_times(medians))
        if times[rank] - np.median(np.delete(times, rank)) >= _SHARE_THAT_EXPLAINS * excess_seconds:
            explaining[name] = times[rank]
    return min(explaining, key=explaining.__getitem__, default=None)


def _times(values: Sequence[float | None]) -> _Times:
    return np.array(values, dtype=np.float64)


def _listed(values: _Times) -> list[float | None]:
    return [None if value != value else value for value in values.round(3).tolist()]

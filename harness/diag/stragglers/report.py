"""Turns windows of timings into reports: suspects, confirmed stragglers, the bottleneck and scores."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.diag.config import FaultConfig, ScoreThresholds
from harness.diag.gpu_health import describe_gpu
from harness.diag.stragglers.analysis import Suspect, Window, find_suspects, steps_for_significance
from harness.diag.stragglers.bottleneck import bottleneck
from harness.diag.stragglers.links import Probe, slow_links
from harness.diag.stragglers.messages import ADVICE
from harness.diag.stragglers.scores import Medians, Scorer, slowest_section
from harness.diag.stragglers.slowdown import Loading, Speeds, SpeedTracker

TIMES = ("data", "compute", "gc", "wait", "other")
_COMMUNICATION_BOUND = 0.5  # a job is communication-bound if every rank waits for more than this fraction


@dataclass(frozen=True)
class WindowDetails:
    """What is recorded of a window besides its steps' times. Version 0.1 recorded none of it."""

    loading: np.ndarray  # [ranks, steps, the fields of Loading]
    between: Mapping[str, float]  # seconds outside the steps, in `checkpoint` and `observe`
    shares: list[float] | None = None  # if the ranks were rebalanced
    probe: Probe | None = None
    gpus: Sequence[Mapping[str, Any] | None] | None = None


def as_window(rows: np.ndarray) -> Window:
    """`rows` is [ranks, steps, column]: `TIMES` in seconds, then work."""
    return Window(*rows.transpose(2, 0, 1))


class Detector:
    """A rank that is slow in one window is a suspect. If it is slow in two consecutive windows, it is a straggler."""

    def __init__(
        self,
        hosts: Sequence[str],
        threshold: float,
        scores: ScoreThresholds | None = None,
        drill: FaultConfig | None = None,
    ) -> None:
        self._hosts, self._threshold, self._drill = hosts, threshold, drill
        self._pending: list[tuple[np.ndarray, WindowDetails | None]] = []
        self._previous: set[tuple[int, str]] = set()
        self._scorer, self._speeds = Scorer(scores or ScoreThresholds()), SpeedTracker(len(hosts))

    def report(
        self, step: int, rows: np.ndarray, sections: Medians | None = None, details: WindowDetails | None = None
    ) -> dict[str, Any]:
        """A window that is too short to judge is joined to the next."""
        self._pending.append((rows, details))
        window = as_window(np.concatenate([each for each, _ in self._pending], axis=1))
        ranks, steps = window.compute.shape
        judged = steps_for_significance(steps, ranks) is not None
        joined = _joined([each for _, each in self._pending if each]) if details else None
        speeds = None
        if joined and judged:
            speeds = self._speeds.update(window, Loading(*joined.loading.transpose(2, 0, 1)), joined.shares)
        suspects = find_suspects(speeds.window if speeds else window, self._threshold)
        if joined and joined.probe and judged:
            suspects += slow_links(window, joined.probe, self._threshold)
        confirmed = [suspect for suspect in suspects if (suspect.rank, suspect.cause) in self._previous]
        if judged:
            self._previous = {(suspect.rank, suspect.cause) for suspect in suspects}
            self._pending.clear()
        total = np.sum([getattr(window, name) for name in TIMES], axis=(0, 2))
        waited = window.wait.sum(axis=1) / np.maximum(total, 1e-9)
        scores = self._scores(window, sections or {}) if steps else None
        described = {suspect: self._describe(step, suspect, sections or {}, joined) for suspect in suspects}
        report = {
            "step": step,
            "steps": steps,
            "judged": judged,
            "suspects": list(described.values()),
            "stragglers": [described[suspect] for suspect in confirmed],
            "communication_bound": bool(ranks > 1 and steps and waited.min() > _COMMUNICATION_BOUND),
            "ranks": self._rank_rows(window, scores["device"], speeds) if scores else [],
            "scores": scores,
        }
        if joined:
            report |= bottleneck(window, joined.between) if steps else {"bottleneck": None}
            report |= {name: value for name in ("shares", "gpus") if (value := getattr(joined, name))}
        if self._drill and step >= self._drill.step:
            report["drill"] = self._drill.description
        return report

    def _describe(
        self, step: int, suspect: Suspect, sections: Medians, details: WindowDetails | None
    ) -> dict[str, Any]:
        locatable = suspect.cause in ("device", "data") and suspect.pattern == "persistent"
        entry = {
            **dataclasses.asdict(suspect),
            "host": self._hosts[suspect.rank],
            "section": slowest_section(suspect.rank, suspect.excess_ms / 1000, sections) if locatable else None,
            "action": ADVICE[suspect.cause],
        }
        if details and details.shares and details.shares[suspect.rank] < max(details.shares):
            entry["rebalanced"] = True
        if details and details.gpus and suspect.cause == "device" and (gpu := describe_gpu(suspect.rank, details.gpus)):
            entry["gpu"] = gpu
        if self._drill and self._drill.explains(suspect.rank, suspect.cause, step):
            entry |= {"drill": True, "action": f"There is nothing to fix: diag.fault.kind={self._drill.kind} does it."}
        return entry

    def _scores(self, window: Window, sections: Medians) -> dict[str, Any]:
        busy = np.median(window.data + window.compute + window.gc + window.other, axis=1)
        timed = {"step": busy.tolist(), **sections}
        return self._scorer.score(np.median(window.compute, axis=1), timed, float(busy.max()))

    def _rank_rows(self, window: Window, device: dict[str, list[float]], speeds: Speeds | None) -> list[dict[str, Any]]:
        """Means per step, and the device's scores."""
        means = {f"{name}_ms": 1000 * getattr(window, name).mean(axis=1) for name in TIMES}
        means["work"] = window.work.mean(axis=1)
        means |= {"slowdown": speeds.slowdown, "capacity": speeds.capacity} if speeds else {}
        columns = {name: values.round(3).tolist() for name, values in means.items()}
        columns |= {f"{kind}_score": device[kind] for kind in ("individual", "relative") if kind in device}
        return [
            {"rank": rank, "host": host, **{name: values[rank] for name, values in columns.items()}}
            for rank, host in enumerate(self._hosts)
        ]


def _joined(windows: Sequence[WindowDetails]) -> WindowDetails:
    between: Counter[str] = Counter()
    for each in windows:
        between.update(each.between)
    loading = np.concatenate([each.loading for each in windows], axis=1)
    return dataclasses.replace(windows[-1], loading=loading, between=between)


def section_rows(report: dict[str, Any]) -> list[dict[str, Any]]:
    """The scores as a table: one row per section and rank."""
    flagged = {(flag["name"], flag["rank"]) for flag in report["scores"]["flagged"] if "section" in flag["kind"]}
    return [
        {
            "section": name,
            "rank": rank,
            **{column: values[rank] for column, values in scores.items()},
            "flagged": (name, rank) in flagged,
        }
        for name, scores in report["scores"]["sections"].items()
        for rank in range(len(report["ranks"]))
    ]

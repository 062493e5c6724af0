"""Turns windows of timings into reports (suspects, confirmed stragglers, scores) and formats their messages."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.diag.config import ScoreThresholds
from harness.diag.stragglers.analysis import Suspect, Window, find_suspects, steps_for_significance
from harness.diag.stragglers.scores import Medians, Scorer, slowest_section

TIMES = ("data", "compute", "gc", "wait", "other")
_COMMUNICATION_BOUND = 0.5  # a job is communication-bound if every rank waits for more than this fraction

_CAUSES = {
    "device": (
        "computes slowly for the work it has",
        "Check its clocks, temperature and other processes, or leave the host out.",
    ),
    "work": ("is assigned more work", "Raise the batch size so that ranks can be balanced, or lower data.max_length."),
    "data": ("gets its data late", "Check its storage and free cores, or raise loader.prefetch."),
    "gc": (
        "pauses for garbage collection",
        "Collect on all ranks at once with diag.gc.every=100, or keep fewer Python objects alive on it.",
    ),
}


class Detector:
    """A rank that is slow in one window is a suspect. If it is slow in two consecutive windows, it is a straggler."""

    def __init__(self, hosts: Sequence[str], threshold: float, scores: ScoreThresholds | None = None) -> None:
        self._hosts = hosts
        self._threshold = threshold
        self._pending: list[np.ndarray] = []
        self._previous: set[tuple[int, str]] = set()
        self._scorer = Scorer(scores or ScoreThresholds())

    def report(self, step: int, rows: np.ndarray, sections: Medians | None = None) -> dict[str, Any]:
        """`rows` is [ranks, steps, column]: `TIMES` in seconds, then work. A too short window is joined to the next."""
        self._pending.append(rows)
        window = Window(*np.concatenate(self._pending, axis=1).transpose(2, 0, 1))
        ranks, steps = window.compute.shape
        judged = steps_for_significance(steps, ranks) is not None
        suspects = find_suspects(window, self._threshold)
        confirmed = [suspect for suspect in suspects if (suspect.rank, suspect.cause) in self._previous]
        if judged:
            self._previous = {(suspect.rank, suspect.cause) for suspect in suspects}
            self._pending.clear()
        total = np.sum([getattr(window, name) for name in TIMES], axis=(0, 2))
        waited = window.wait.sum(axis=1) / np.maximum(total, 1e-9)
        scores = self._scores(window, sections or {}) if steps else None
        described = {suspect: self._describe(suspect, sections or {}) for suspect in suspects}
        return {
            "step": step,
            "steps": steps,
            "judged": judged,
            "suspects": list(described.values()),
            "stragglers": [described[suspect] for suspect in confirmed],
            "communication_bound": bool(ranks > 1 and steps and waited.min() > _COMMUNICATION_BOUND),
            "ranks": self._rank_rows(window, scores["device"]) if scores else [],
            "scores": scores,
        }

    def _describe(self, suspect: Suspect, sections: Medians) -> dict[str, Any]:
        locatable = suspect.cause in ("device", "data") and suspect.pattern == "persistent"
        return {
            **dataclasses.asdict(suspect),
            "host": self._hosts[suspect.rank],
            "section": slowest_section(suspect.rank, suspect.excess_ms / 1000, sections) if locatable else None,
            "action": _CAUSES[suspect.cause][1],
        }

    def _scores(self, window: Window, sections: Medians) -> dict[str, Any]:
        busy = np.median(window.data + window.compute + window.gc + window.other, axis=1)
        timed = {"step": busy.tolist(), **sections}
        return self._scorer.score(np.median(window.compute, axis=1), timed, float(busy.max()))

    def _rank_rows(self, window: Window, device: dict[str, list[float]]) -> list[dict[str, Any]]:
        """Means per step, and the device's scores."""
        means = {f"{name}_ms": 1000 * getattr(window, name).mean(axis=1) for name in TIMES}
        means["work"] = window.work.mean(axis=1)
        columns = {name: values.round(3).tolist() for name, values in means.items()}
        columns |= {f"{kind}_score": device[kind] for kind in ("individual", "relative") if kind in device}
        return [
            {"rank": rank, "host": host, **{name: values[rank] for name, values in columns.items()}}
            for rank, host in enumerate(self._hosts)
        ]


def verdict(report: dict[str, Any]) -> str:
    """The report as one console line, with the compute, wait and data times."""
    if not report["ranks"]:
        return f"Step {report['step']}: still warming up, no timings yet."
    if report["suspects"]:
        finding = "; ".join(
            f"rank {suspect['rank']} {_CAUSES[suspect['cause']][0]} "
            f"({'straggler' if suspect in report['stragglers'] else 'suspect'}, +{suspect['excess_ms']:.0f} ms)"
            for suspect in report["suspects"][:3]
        )
    elif len(report["ranks"]) == 1:
        finding = "one rank, no peers to compare"
    elif not report["judged"]:
        finding = "too few steps to judge yet"
    elif report["communication_bound"]:
        finding = "no straggler, but all ranks mostly wait for communication"
    else:
        finding = "no straggler"
    times = ", ".join(f"{name} {_range_of(report['ranks'], f'{name}_ms')} ms" for name in ("compute", "wait", "data"))
    return f"Step {report['step']}: {finding}. Per step: {times}."


def alert(straggler: dict[str, Any], report: dict[str, Any]) -> str:
    """Three lines: the finding, the evidence, and what to do."""
    where = f", mostly in {straggler['section']}" if straggler.get("section") else ""
    return (
        f"Straggler: rank {straggler['rank']} on {straggler['host']} {_CAUSES[straggler['cause']][0]}.\n"
        f"It lost {straggler['excess_ms']:.0f} ms a step to its peers ({straggler['share']:.0%} of a step, "
        f"{straggler['pattern']}{where}) in the {report['steps']} steps up to {report['step']}, "
        "and was slow in the previous window too.\n"
        f"{straggler['action']}"
    )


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


def _range_of(rows: list[dict[str, Any]], column: str) -> str:
    low, high = (f"{extreme(row[column] for row in rows):.0f}" for extreme in (min, max))
    return low if low == high else f"{low}-{high}"

"""From windows of timings to reports: suspects, confirmed stragglers, scores, and the words for them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.diag.stragglers.analysis import Suspect, Window, find_suspects, steps_to_convict

TIMES = ("data", "compute", "gc", "wait", "other")
_COMMUNICATION_BOUND = 0.5  # the share of its step that even the least idle rank waits

_CAUSES = {
    "device": (
        "computes slowly for the work it has",
        "Check its clocks, temperature and other processes, or leave the host out.",
    ),
    "work": (
        "is dealt more work",
        "Raise the step size so that examples can be balanced, or lower data.max_length.",
    ),
    "data": ("gets its data late", "Check its storage and free cores, or raise loader.prefetch."),
    "gc": (
        "pauses for garbage collection",
        "Keep fewer Python objects alive on it, or call gc.freeze() after set-up.",
    ),
}


class Detector:
    """Remembers what spans windows. One window makes a suspect; two in a row, a straggler."""

    def __init__(self, hosts: Sequence[str], threshold: float) -> None:
        self._hosts = hosts
        self._threshold = threshold
        self._unjudged: list[np.ndarray] = []
        self._previous: set[tuple[int, str]] = set()
        self._best_compute = np.full(len(hosts), np.inf)

    def report(self, step: int, rows: np.ndarray) -> dict[str, Any]:
        """`rows` is [ranks, steps, column]: `TIMES` in seconds, then work. Short windows are pooled until they tell."""
        self._unjudged.append(rows)
        window = Window(*np.concatenate(self._unjudged, axis=1).transpose(2, 0, 1))
        ranks, steps = window.compute.shape
        judged = steps_to_convict(steps, ranks) is not None
        suspects = find_suspects(window, self._threshold)
        confirmed = [suspect for suspect in suspects if (suspect.rank, suspect.cause) in self._previous]
        if judged:
            self._previous = {(suspect.rank, suspect.cause) for suspect in suspects}
            self._unjudged.clear()
        waited = window.wait.sum(axis=1) / np.maximum(
            np.sum([getattr(window, name) for name in TIMES], axis=(0, 2)), 1e-9
        )
        return {
            "step": step,
            "steps": steps,
            "judged": judged,
            "suspects": [self._describe(suspect) for suspect in suspects],
            "stragglers": [self._describe(suspect) for suspect in confirmed],
            "communication_bound": bool(ranks > 1 and steps and waited.min() > _COMMUNICATION_BOUND),
            "ranks": self._rank_rows(window) if steps else [],
        }

    def _describe(self, suspect: Suspect) -> dict[str, Any]:
        return {
            **dataclasses.asdict(suspect),
            "host": self._hosts[suspect.rank],
            "action": _CAUSES[suspect.cause][1],
        }

    def _rank_rows(self, window: Window) -> list[dict[str, Any]]:
        """Means per step. A score is a reference time over the rank's own median compute, so 1 is best."""
        compute = np.maximum(np.median(window.compute, axis=1), 1e-9)
        self._best_compute = np.minimum(self._best_compute, compute)
        columns = {f"{name}_ms": 1000 * getattr(window, name).mean(axis=1) for name in TIMES}
        columns["work"] = window.work.mean(axis=1)
        columns["individual_score"] = self._best_compute / compute
        if len(compute) > 1:
            columns["relative_score"] = compute.min() / compute
        return [
            {
                "rank": rank,
                "host": host,
                **{name: round(float(values[rank]), 3) for name, values in columns.items()},
            }
            for rank, host in enumerate(self._hosts)
        ]


def verdict(report: dict[str, Any]) -> str:
    """One line, which also says how the time divides."""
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
    else:
        finding = (
            "no straggler, but all ranks mostly wait for communication"
            if report["communication_bound"]
            else "no straggler"
        )
    times = ", ".join(f"{name} {_span(report['ranks'], f'{name}_ms')} ms" for name in ("compute", "wait", "data"))
    return f"Step {report['step']}: {finding}. Per step: {times}."


def alert(straggler: dict[str, Any], report: dict[str, Any]) -> str:
    """Verdict, evidence and next action, a line each."""
    return (
        f"Straggler: rank {straggler['rank']} on {straggler['host']} {_CAUSES[straggler['cause']][0]}.\n"
        f"It lost {straggler['excess_ms']:.0f} ms a step to its peers ({straggler['share']:.0%} of a step, "
        f"{straggler['pattern']}) in the {report['steps']} steps up to {report['step']}, and trailed before too.\n"
        f"{straggler['action']}"
    )


def _span(rows: list[dict[str, Any]], column: str) -> str:
    low, high = (f"{extreme(row[column] for row in rows):.0f}" for extreme in (min, max))
    return low if low == high else f"{low}-{high}"

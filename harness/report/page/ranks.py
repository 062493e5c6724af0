"""Data for the report's Ranks section: a heat map of busy time, and each rank's time per phase."""

import io
import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness.diag.action_log import read_actions
from harness.diag.phases.read import Group, parse_lines
from harness.diag.stragglers.bottleneck import name_bottleneck
from harness.errors import listed
from harness.io.files import read_jsonl
from harness.io.run_folder import DiagDir
from harness.report.page.charts import Chart, Curve, Values, line_chart

_TAIL_BYTES = 200_000  # about 300 steps of a phase log, which may be of any length
_MAX_ROWS, _MAX_COLUMNS = 64, 100
_MAX_CURVES = 8
_IDLE = ("wait", "other")


class Busy(NamedTuple):
    """Each rank's time per step, excluding waiting, in the window that ends at `step`."""

    step: int
    ms: list[float]


@dataclass
class Stragglers:
    """A summary of `stragglers.jsonl`, which may be too large to keep in memory."""

    busy: list[Busy] = field(default_factory=list)
    confirmed: dict[tuple[int, str], list[tuple[dict[str, Any], dict[str, Any]]]] = field(default_factory=dict)
    suspected: int = 0  # windows
    judged: int = 0
    communication_bound: int = 0
    latest: dict[str, Any] | None = None  # the last report with timings
    ms: Counter[str] = field(default_factory=Counter)  # of the judged windows, by what held the job up
    drill: str | None = None

    @property
    def bottleneck(self) -> dict[str, Any] | None:
        """Of the whole run, in a report's fields."""
        if not self.ms:
            return None
        found = name_bottleneck(self.ms) | {"drill": self.drill}
        if self.confirmed:
            named = listed([f"rank {rank} ({cause})" for rank, cause in sorted(self.confirmed)])
            advice = "" if found["bottleneck"] == "compute" else f" {found['bottleneck_action']}"
            found["bottleneck_action"] = f"Look first at what held the others up: {named}.{advice}"
        return found


class Cell(NamedTuple):
    column: int
    row: int
    excess: float  # busy time above the median rank's, as a fraction of it


@dataclass(frozen=True)
class HeatMap:
    rows: list[str]
    columns: list[int]  # the last step of each
    cells: list[Cell]


def read_stragglers(path: Path) -> Stragglers:
    found = Stragglers()
    for report in read_jsonl(path):
        found.judged += report["judged"]
        found.suspected += bool(report["suspects"])
        found.communication_bound += report["judged"] and report["communication_bound"]
        window = {"step": report["step"], "steps": report["steps"]}
        for straggler in report["stragglers"]:
            found.confirmed.setdefault((straggler["rank"], straggler["cause"]), []).append((straggler, window))
        if report["ranks"]:
            found.latest = report
            own = [row["data_ms"] + row["compute_ms"] + row["gc_ms"] for row in report["ranks"]]
            found.busy.append(Busy(report["step"], own))
            if report["judged"] and "time" in report:
                span = report["steps"] * (own[0] + report["ranks"][0]["wait_ms"])
                found.ms.update({name: share * span for name, share in report["time"].items()})
                found.drill = report.get("drill", found.drill)
    return found


def shares_chart(diag: DiagDir, last_step: int) -> Chart | None:
    """Of many ranks, those that were dealt least."""
    changes = {line["from_step"]: line["shares"] for line in read_actions(diag, "rebalance")}
    if not changes:
        return None
    ranks = len(changes[max(changes)])
    changes = {0: [1 / ranks] * ranks} | {step: each for step, each in sorted(changes.items()) if len(each) == ranks}
    steps = np.repeat([*changes, max(last_step, *changes)], 2)[1:-1].astype(np.float64)
    shares = np.repeat(list(changes.values()), 2, axis=0)  # [steps, ranks]
    shown = sorted(shares.min(axis=0).argsort(kind="stable")[:_MAX_CURVES].tolist())
    curves = {f"rank {rank}": Curve(steps, shares[:, rank]) for rank in shown}
    return line_chart("Share of each step's examples, by length", curves, unit="%", from_zero=True)


def recent_steps(diag: DiagDir) -> dict[int, list[Group]]:
    """The warm steps at the end of each rank's phase log."""
    steps = {}
    for rank, folder in diag.ranks().items():
        if (path := folder.phases).is_file():
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
                groups = parse_lines(path, io.TextIOWrapper(file, "utf-8", errors="replace")).keyed.values()
            if warm := [group for group in groups if not group.cold and not group.traced]:
                steps[rank] = warm
    return steps


def breakdown(steps: dict[int, list[Group]]) -> dict[str, dict[str, float]]:
    """Mean milliseconds per phase, for each rank or for each group of consecutive ranks."""
    phases = list(dict.fromkeys(name for groups in steps.values() for group in groups for name in group.phases))
    means = [[np.mean([group.phases.get(name, 0) for group in own]) / 1e6 for name in phases] for own in steps.values()]
    return {
        _label([*steps][row]): dict(zip(phases, np.mean(means[row], 0), strict=True))
        for row in _bins(len(steps), _MAX_ROWS)
    }


def busy_by_step(steps: dict[int, list[Group]]) -> list[Busy]:
    by_step: dict[int, list[float]] = {}
    for rank, groups in steps.items():
        for group in groups:
            own = sum(ns for name, ns in group.phases.items() if name not in _IDLE) / 1e6
            by_step.setdefault(group.step or 0, [math.nan] * (max(steps) + 1))[rank] = own
    return [Busy(*item) for item in sorted(by_step.items())]


def heat_map(busy: list[Busy]) -> HeatMap | None:
    """A column of several steps shows their mean. A row of several ranks shows the slowest."""
    ranks = max((len(each.ms) for each in busy), default=0)
    if ranks < 2:
        return None
    times = np.full((len(busy), ranks), np.nan)  # a resume may change the number of ranks
    for index, each in enumerate(busy):
        times[index, : len(each.ms)] = each.ms
    rows, columns, cells = _bins(ranks, _MAX_ROWS), _bins(len(busy), _MAX_COLUMNS), []
    for column, steps in enumerate(columns):
        excess = _excess(times[steps])
        worst = [np.fmax.reduce(excess[row]) for row in rows]
        cells += [Cell(column, row, float(value)) for row, value in enumerate(worst) if not np.isnan(value)]
    labels = [_label(list(range(ranks))[row]) for row in rows]
    return HeatMap(labels, [busy[steps][-1].step for steps in columns], cells)


def _excess(times: Values) -> Values:
    """[steps, ranks] -> [ranks], relative to the lower median: of two ranks, the faster one."""
    counts = np.isfinite(times).sum(axis=0)
    means = np.where(counts > 0, np.nansum(times, axis=0) / np.maximum(counts, 1), np.nan)
    return means / max(np.nanpercentile(means, 50, method="lower"), 1e-9) - 1


def _bins(count: int, max_bins: int) -> list[slice]:
    size = max(1, math.ceil(count / max_bins))
    return [slice(first, first + size) for first in range(0, count, size)]


def _label(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"{ranks[0]}-{ranks[-1]}"

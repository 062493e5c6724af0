"""Records each step's timings, and gathers them once per interval for a report."""

import logging
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from harness.diag.activity import ActivityClock
from harness.diag.clock import COMPUTE, StepClock, StepTiming
from harness.diag.config import FaultConfig, StragglerConfig
from harness.diag.diagnostic import MAX_RANKS_WITH_CURVES, Diagnostic, DiagnosticContext
from harness.diag.gpu_health import GpuHealth
from harness.diag.stragglers import timings
from harness.diag.stragglers.links import ProbeSchedule
from harness.diag.stragglers.messages import alert, verdict
from harness.diag.stragglers.report import TIMES, as_window, section_rows
from harness.distributed.link_probe import probe_links
from harness.engine.observer import StepRecord, TableRows
from harness.io.files import truncate_after
from harness.trace import listening

log = logging.getLogger(__name__)

_MAX_HISTORY_ROWS = 1000


class _RankWindow(NamedTuple):
    """One rank's window, in microseconds."""

    times: list[list[int]]  # [steps, TIMES]
    work: list[float]
    loading: list[tuple[float, int]]  # per step, the fields of `Loading`
    sections: dict[str, int]  # medians
    between: dict[str, int]
    gpu: dict[str, Any] | None


class StragglerMonitor(Diagnostic):
    name = "The straggler detector"

    def __init__(
        self,
        context: DiagnosticContext,
        config: StragglerConfig,
        clock: StepClock,
        hosts: Sequence[str],
        compute_phases: Sequence[str] = COMPUTE,
        drill: FaultConfig | None = None,
    ) -> None:
        super().__init__(context)
        self.latest: dict[str, Any] | None = None  # on rank 0
        self._config, self._clock, self._hosts, self._compute_phases = config, clock, hosts, compute_phases
        self._header = timings.header_line(context.done, hosts, config, drill)
        self._detector, self._probes = timings.detector_for(self._header), ProbeSchedule(config.threshold)
        self._activity, self._gpu = ActivityClock("other"), GpuHealth(context.world.device)
        self._first_timed = context.done + config.warmup + 1
        self._shares: Sequence[float] | None = None
        self._window: list[tuple[StepTiming, float, tuple[float, int]]] = []
        self._alerted: set[tuple[int, str]] = set()
        self._shown: set[str] = set()  # the bottlenecks that the console has named
        self._history: TableRows = []

    def rebalanced(self, first_step: int, shares: Sequence[float] | None) -> None:
        """The steps that were prefetched with the old shares are not timed."""
        self._first_timed, self._shares = max(self._first_timed, first_step), shares

    def start(self) -> None:
        self.resources.enter_context(listening(self._activity))
        self.resources.enter_context(self._gpu)
        if self.context.world.is_main:
            self._timings = self._open(self.context.diag.timings)
            self._reports = self._open(self.context.diag.stragglers)
            self._timings.write(timings.as_line(self._header))

    def observe(self, record: StepRecord) -> None:
        if record.step >= self._first_timed and record.step not in self.context.traced:
            loading = (round(record.dealt, 3), round(1e6 * record.load_seconds))
            self._window.append((self._clock.last, record.work, loading))
        else:
            self._activity.take()

    def exchanges_after(self, step: int) -> bool:
        return step % self._config.interval == 0

    def contribute(self) -> _RankWindow:
        window, self._window = self._window, []
        samples = defaultdict(list)
        for timing, *_ in window if self._config.times_sections else ():
            for name, ns in timing.sections.items():
                samples[name].append(ns // 1000)
        seconds = self._activity.take()
        return _RankWindow(
            [self._row(timing) for timing, *_ in window],
            [work for _, work, _ in window],
            [loading for *_, loading in window],
            {name: statistics.median_low(values) for name, values in samples.items()},
            {name: round(1e6 * seconds[name]) for name in ("checkpoint", "observe")},
            self._gpu.take(),
        )

    def exchange(self, record: StepRecord) -> None:
        """Rank 0 alone analyses, so it tells the others whether to probe their links."""
        world, probe = self.context.world, None
        parts = world.gather_all(self.guarded(self.contribute))
        window = self.guarded(self._join, record.step, parts) if world.is_main else None
        if world.announce(window and self.guarded(self._probes.is_due, as_window(timings.rows_of(window)))):
            probe = [row for rows in world.gather_all(probe_links(world, self._hosts)) for row in rows]
        if window:
            self.guarded(self._report, record, window | ({"probe": probe} if probe else {}))
        self._activity.take()  # or this exchange would count as the next window's logging

    def why_no_output(self) -> str | None:
        if self.latest and not self.latest["ranks"] and not self.context.done:
            return f"no step was timed after diag.straggler.warmup={self._config.warmup}. Lower it, or train longer."
        return None

    def _join(self, step: int, parts: list[Any]) -> dict[str, Any]:
        if None in parts:
            raise RuntimeError(f"rank {parts.index(None)} sent no timings")
        names, gpus = dict.fromkeys(name for part in parts for name in part.sections), [part.gpu for part in parts]
        return {
            "step": step,
            **{name: [getattr(part, name) for part in parts] for name in ("times", "work", "loading")},
            "sections": {name: [part.sections.get(name) for part in parts] for name in names},
            "between": {name: max(part.between[name] for part in parts) for name in parts[0].between},
            **({"shares": self._shares} if self._shares else {}),
            **({"gpus": gpus} if any(gpus) else {}),
        }

    def _report(self, record: StepRecord, window: dict[str, Any]) -> None:
        if "probe" in window:
            self._probes.record(as_window(timings.rows_of(window)), window["probe"])
        self._timings.write(timings.as_line(window))
        self.latest = timings.report_window(self._detector, window)
        self._reports.write(timings.as_line(self.latest))
        self._add_messages(record, self.latest)
        if self.latest["ranks"]:
            self._add_tables(record, self.latest)

    def _open(self, path: Path) -> TextIO:
        path.parent.mkdir(parents=True, exist_ok=True)
        truncate_after(path)
        return self.resources.enter_context(path.open("a", encoding="utf-8", buffering=1))

    def _row(self, timing: StepTiming) -> list[int]:
        spent = {**timing.durations, "compute": 0}
        spent["compute"] = sum(spent.pop(phase) for phase in self._compute_phases)
        return [spent.get(name, 0) // 1000 for name in TIMES]

    def _add_messages(self, record: StepRecord, report: dict[str, Any]) -> None:
        """Every report goes to the log. The console gets the first, a new bottleneck, and who is or was a straggler."""
        log.info("%s", line := verdict(report))
        record.numbers["stragglers/suspects"] = len(report["suspects"])
        record.numbers["stragglers/confirmed"] = len(report["stragglers"])
        if not report["judged"]:
            return
        if not self._shown or not (report["suspects"] or report["bottleneck"] in self._shown):
            record.notes.append(line)
            self._shown.add("compute" if report["suspects"] else report["bottleneck"])
        confirmed = {(straggler["rank"], straggler["cause"]): straggler for straggler in report["stragglers"]}
        record.alerts += [alert(straggler, report) for key, straggler in confirmed.items() if key not in self._alerted]
        recovered = {rank for rank, _ in self._alerted} - {suspect["rank"] for suspect in report["suspects"]}
        record.notes += [f"Step {record.step}: rank {rank} is no longer slow." for rank in sorted(recovered)]
        self._alerted = set(confirmed)

    def _add_tables(self, record: StepRecord, report: dict[str, Any]) -> None:
        ranks = report["ranks"]
        record.tables["stragglers/ranks"] = [row | _causes_of(row["rank"], report) for row in ranks]
        record.tables["stragglers/sections"] = section_rows(report)
        if report["suspects"]:
            found = [_history_row(each, report) for each in report["suspects"]]
            record.tables["stragglers/history"] = self._history = [*self._history, *found][-_MAX_HISTORY_ROWS:]
        record.numbers |= {f"bottleneck/{name}": share for name, share in report["time"].items()}
        for column in ("compute_ms", "wait_ms", "data_ms"):
            record.numbers[f"ranks/{column}/max"] = max(row[column] for row in ranks)
            if len(ranks) <= MAX_RANKS_WITH_CURVES:
                record.numbers |= {f"ranks/{column}/rank{row['rank']}": row[column] for row in ranks}


def _history_row(suspect: dict[str, Any], report: dict[str, Any]) -> dict[str, Any]:
    optional = {"drill": False, "rebalanced": False, "gpu": None}  # a table's rows need the same columns, in one order
    always = {name: value for name, value in suspect.items() if name not in optional}
    extras = {name: suspect.get(name, default) for name, default in optional.items()}
    return {"step": report["step"], **always, "confirmed": suspect in report["stragglers"], **extras}


def _causes_of(rank: int, report: dict[str, Any]) -> dict[str, str]:
    return {
        kind: ", ".join(
            entry["cause"] + " (drill)" * entry.get("drill", False)
            for entry in report[f"{kind}s"]
            if entry["rank"] == rank
        )
        for kind in ("suspect", "straggler")
    }

"""Records each step's timings, and gathers them once per interval for a report."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from harness.diag.clock import COMPUTE, StepClock, StepTiming
from harness.diag.config import StragglerConfig
from harness.diag.diagnostic import Diagnostic, DiagnosticContext
from harness.diag.stragglers import timings
from harness.diag.stragglers.report import TIMES, alert, section_rows, verdict
from harness.engine.observer import StepRecord, TableRows

_MAX_RANKS_WITH_CURVES = 32
_MAX_HISTORY_ROWS = 1000


class _RankWindow(NamedTuple):
    """One rank's window, in microseconds."""

    times: list[list[int]]  # [steps, TIMES]
    work: list[float]
    sections: dict[str, int]  # medians


class StragglerMonitor(Diagnostic):
    name = "The straggler detector"

    def __init__(
        self,
        context: DiagnosticContext,
        config: StragglerConfig,
        clock: StepClock,
        hosts: Sequence[str],
        compute_phases: Sequence[str] = COMPUTE,
    ) -> None:
        super().__init__(context)
        self.latest: dict[str, Any] | None = None  # on rank 0
        self._config, self._clock, self._compute_phases = config, clock, compute_phases
        self._header = timings.header_line(context.done, hosts, config)
        self._detector = timings.detector_for(self._header)
        self._window: list[tuple[StepTiming, float]] = []
        self._alerted: set[tuple[int, str]] = set()
        self._history: TableRows = []

    def start(self) -> None:
        if self.context.world.is_main:
            self._timings = self._open(self.context.diag.timings)
            self._reports = self._open(self.context.diag.stragglers)
            self._timings.write(timings.as_line(self._header))

    def observe(self, record: StepRecord) -> None:
        if record.step > self.context.done + self._config.warmup and record.step not in self.context.traced:
            self._window.append((self._clock.last, record.work))

    def exchanges_after(self, step: int) -> bool:
        return step % self._config.interval == 0

    def contribute(self) -> _RankWindow:
        window, self._window = self._window, []
        samples = defaultdict(list)
        for timing, _ in window if self._config.times_sections else ():
            for name, ns in timing.sections.items():
                samples[name].append(ns // 1000)
        medians = {name: statistics.median_low(values) for name, values in samples.items()}
        return _RankWindow([self._row(timing) for timing, _ in window], [work for _, work in window], medians)

    def receive(self, record: StepRecord, parts: list[Any]) -> None:
        if not self.context.world.is_main:
            return
        if None in parts:
            raise RuntimeError(f"rank {parts.index(None)} sent no timings")
        names = dict.fromkeys(name for part in parts for name in part.sections)
        window = {
            "step": record.step,
            "times": [part.times for part in parts],
            "work": [part.work for part in parts],
            "sections": {name: [part.sections.get(name) for part in parts] for name in names},
        }
        self._timings.write(timings.as_line(window))
        self.latest = timings.report_window(self._detector, window)
        self._reports.write(timings.as_line(self.latest))
        self._add_alerts(record, self.latest)
        if self.latest["ranks"]:
            self._add_tables(record, self.latest)

    def why_no_output(self) -> str | None:
        if self.step < self._config.interval:
            return f"the run's {self.step} steps are fewer than diag.straggler.interval={self._config.interval}."
        if self.latest and not self.latest["ranks"] and not self.context.done:
            return f"no step was timed after diag.straggler.warmup={self._config.warmup}. Lower it, or train longer."
        return None

    def _open(self, path: Path) -> TextIO:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = self.resources.enter_context(path.open("a+", encoding="utf-8", buffering=1))
        if self.context.done and not (written := path.read_bytes()).endswith(b"\n"):
            file.truncate(written.rfind(b"\n") + 1)  # drop a truncated last line
        return file

    def _row(self, timing: StepTiming) -> list[int]:
        spent = {**timing.durations, "compute": 0}
        spent["compute"] = sum(spent.pop(phase) for phase in self._compute_phases)
        return [spent.get(name, 0) // 1000 for name in TIMES]

    def _add_alerts(self, record: StepRecord, report: dict[str, Any]) -> None:
        record.notes.append(verdict(report))
        record.numbers["stragglers/suspects"] = len(report["suspects"])
        record.numbers["stragglers/confirmed"] = len(report["stragglers"])
        confirmed = {(straggler["rank"], straggler["cause"]): straggler for straggler in report["stragglers"]}
        record.alerts += [alert(straggler, report) for key, straggler in confirmed.items() if key not in self._alerted]
        if report["judged"]:
            self._alerted = set(confirmed)

    def _add_tables(self, record: StepRecord, report: dict[str, Any]) -> None:
        ranks = report["ranks"]
        record.tables["stragglers/ranks"] = [row | _causes_of(row["rank"], report) for row in ranks]
        record.tables["stragglers/sections"] = section_rows(report)
        if report["suspects"]:
            found = [
                {"step": record.step, **each, "confirmed": each in report["stragglers"]} for each in report["suspects"]
            ]
            record.tables["stragglers/history"] = self._history = [*self._history, *found][-_MAX_HISTORY_ROWS:]
        for column in ("compute_ms", "wait_ms", "data_ms"):
            record.numbers[f"ranks/{column}/max"] = max(row[column] for row in ranks)
            if len(ranks) <= _MAX_RANKS_WITH_CURVES:
                record.numbers |= {f"ranks/{column}/rank{row['rank']}": row[column] for row in ranks}


def _causes_of(rank: int, report: dict[str, Any]) -> dict[str, str]:
    return {
        kind: ", ".join(entry["cause"] for entry in report[f"{kind}s"] if entry["rank"] == rank)
        for kind in ("suspect", "straggler")
    }

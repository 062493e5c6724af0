"""Records each step's timings, and gathers them once per interval for a report."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from harness.diag.clock import COMPUTE, StepClock, StepTiming
from harness.diag.config import StragglerConfig
from harness.diag.stragglers.report import TIMES, Detector, alert, verdict
from harness.engine.observer import Observer, StepRecord
from harness.jsonl import JsonLines
from harness.world import World

FORMAT_VERSION = 1
log = logging.getLogger(__name__)


class StragglerMonitor(Observer):
    def __init__(
        self, path: Path, config: StragglerConfig, clock: StepClock, world: World, hosts: Sequence[str]
    ) -> None:
        self._config, self._clock, self._world = config, clock, world
        self._lines = JsonLines(path, FORMAT_VERSION) if world.is_main else None
        self._detector = Detector(hosts, config.threshold)
        self._window: list[tuple[StepTiming, float]] = []
        self._alerted: set[tuple[int, str]] = set()
        self._last_step = 0

    def on_step(self, record: StepRecord) -> None:
        self._last_step = record.step
        if record.step > self._config.warmup:
            self._window.append((self._clock.last, record.work))
        if not record.step or record.step % self._config.interval:
            return
        own = np.array([_row(timing, work) for timing, work in self._window]).reshape(-1, len(TIMES) + 1)
        self._window.clear()
        rows = np.stack(self._world.gather(own))
        if self._lines is not None:
            self._publish(record, rows, self._lines)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._lines is None:
            return
        self._lines.close()
        if error is None and self._last_step < self._config.interval:
            log.warning(
                "No straggler report: the run's %d steps are fewer than diag.straggler.interval=%d.",
                self._last_step,
                self._config.interval,
            )

    def _publish(self, record: StepRecord, rows: np.ndarray, lines: JsonLines) -> None:
        report = self._detector.report(record.step, rows)
        lines.write(report)
        record.notes.append(verdict(report))
        record.numbers["stragglers/suspects"] = len(report["suspects"])
        record.numbers["stragglers/confirmed"] = len(report["stragglers"])
        if report["ranks"]:
            record.tables["stragglers/ranks"] = [{**row, **_standing(row["rank"], report)} for row in report["ranks"]]
        confirmed = {(straggler["rank"], straggler["cause"]): straggler for straggler in report["stragglers"]}
        record.alerts += [alert(straggler, report) for key, straggler in confirmed.items() if key not in self._alerted]
        if report["judged"]:
            self._alerted = set(confirmed)


def _row(timing: StepTiming, work: float) -> list[float]:
    spent = {**timing.durations, "compute": sum(timing.durations[phase] for phase in COMPUTE)}
    return [*(spent[name] / 1e9 for name in TIMES), work]


def _standing(rank: int, report: dict[str, list[dict[str, object]]]) -> dict[str, str]:
    return {
        kind: ", ".join(str(entry["cause"]) for entry in report[f"{kind}s"] if entry["rank"] == rank)
        for kind in ("suspect", "straggler")
    }

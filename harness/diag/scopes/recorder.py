"""scope-stats: records time and memory by scope and module in the sampled steps."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from torch import nn

from harness.diag.diagnostic import DiagnosticContext, StepTracer
from harness.diag.failure_locator import FailureLocator
from harness.diag.operators import OperatorCall, OperatorRecorder, recording_operators
from harness.diag.scope_tracker import Frame, ScopePath, ScopeTracker
from harness.diag.scopes.analysis import FORMAT_VERSION
from harness.diag.scopes.meters import Meter, meter_for
from harness.engine.observer import Findings, StepRecord
from harness.io.files import write_atomic
from harness.io.run_folder import RankDir


class ScopeStats(StepTracer):
    name, key = "scope-stats", "diag.scope_stats.steps"

    def __init__(
        self,
        context: DiagnosticContext,
        steps: list[int],
        root: nn.Module,
        locator: FailureLocator,
        publish: Callable[[RankDir], Findings],
    ) -> None:
        """`publish` writes `scope_stats.html` from the files in a rank's folder."""
        super().__init__(context, steps)
        self._root, self._locator, self._publish = root, locator, publish
        self._path = context.folder.scope_stats
        self._scopes: list[str] = []
        self._last_scope_bytes = 0

    def start(self) -> None:
        self.context.folder.path.mkdir(parents=True, exist_ok=True)
        self._write_header()
        self._last_scope_file = self.resources.enter_context(self.context.folder.last_scope.open("wb"))
        super().start()

    def enter(self, name: str) -> None:
        super().enter(name)
        self._scopes.append(name)
        self.guarded(self._write_last_scope)

    def exit(self, name: str) -> None:
        self._scopes.pop()
        self.guarded(self._write_last_scope)
        super().exit(name)

    @contextmanager
    def tracing(self, step: int) -> Iterator[None]:
        meter = meter_for(self.context.world.device)
        with self._path.open("a", encoding="utf-8", buffering=1) as file, meter.measuring():
            tracker = ScopeTracker(self, self._root)
            sampler = ScopeSampler(step, meter, tracker, self._locator, file)
            tracker.on_change = sampler.move
            sampler.move(tracker.current_path())
            with tracker.tracking(), recording_operators(self, sampler):
                yield
            sampler.move(())

    def observe(self, record: StepRecord) -> None:
        if record.step in self.steps:
            findings = self._publish(self.context.folder)
            if record.step != max(self.steps):
                findings.notes.clear()
            record.include(findings, "")

    def finish(self, error: BaseException | None) -> None:
        self.context.folder.last_scope.unlink(missing_ok=True)
        self._write_header(fatal=error is not None)
        self._publish(self.context.folder)

    def why_no_output(self) -> str | None:
        return None if self._path.read_bytes().count(b"\n") > 1 else self.why_not_traced()

    def _write_header(self, *, fatal: bool = False) -> None:
        """Rewrite the header line. Earlier records are kept, except a truncated last line."""
        lines = self._path.read_text(encoding="utf-8").splitlines(keepends=True) if self._path.exists() else []
        records = [line for line in lines[1:] if line.endswith("\n")]
        meter, world = meter_for(self.context.world.device), self.context.world
        header = {"version": FORMAT_VERSION, "rank": world.rank, "device": str(world.device), "source": meter.source}
        header |= {"capacity": meter.capacity, "fatal": fatal, "death": self._locator.failure if fatal else None}
        write_atomic(self._path, "".join([json.dumps(header), "\n", *records]))

    def _write_last_scope(self) -> None:
        """Keep the open scopes on disk, because no handler runs when the kernel's OOM killer ends the process."""
        step = self._locator.current_step
        content = json.dumps({"version": FORMAT_VERSION, "step": step, "scope": self._scopes}).encode()
        self._last_scope_bytes = os.pwrite(self._last_scope_file.fileno(), content.ljust(self._last_scope_bytes), 0)


class ScopeSampler(OperatorRecorder):
    def __init__(self, step: int, meter: Meter, tracker: ScopeTracker, locator: FailureLocator, file: TextIO) -> None:
        self._step, self._meter, self._tracker = step, meter, tracker
        self._locator, self._file = locator, file
        self._open: ScopePath = ()
        self._peaks: list[int] = []  # of the open scopes
        self._operators = 0
        self._origin_ns = time.perf_counter_ns()

    def before(self) -> None:
        self.move(self._tracker.current_path())  # no hook fires when the backward pass moves to another module

    def after(self, call: OperatorCall) -> None:
        began = time.perf_counter_ns()
        self._meter.count(call)
        self._operators += 1
        self._exclude_overhead(began)

    def failing(self, error: Exception) -> None:
        self._locator.record_failure(error, [frame.name for frame in self._open])

    def move(self, path: ScopePath) -> None:
        if path == self._open:
            return
        began = time.perf_counter_ns()
        allocated, live, peak = self._meter.read()
        self._peaks = [max(each, peak) for each in self._peaks]  # read() resets the meter's peak
        counters = {"t_ns": began - self._origin_ns, "ops": self._operators, "allocated": allocated, "live": live}
        counters["high"] = peak  # since the previous move
        while self._open != path[: len(self._open)]:
            self._open, frame = self._open[:-1], self._open[-1]
            self._write("end", frame, **counters, peak=self._peaks.pop(), found=self._meter.found)
        for frame in path[len(self._open) :]:
            self._write("begin", frame, **counters, site=frame.site, kind="module" if frame.is_module else "scope")
            self._open = (*self._open, frame)
            self._peaks.append(live)
        self._exclude_overhead(began)

    def _exclude_overhead(self, began_ns: int) -> None:
        self._origin_ns += time.perf_counter_ns() - began_ns

    def _write(self, phase: str, frame: Frame, **fields: Any) -> None:
        record = {"phase": phase, "step": self._step, "depth": len(self._open), "name": frame.name, **fields}
        self._file.write(json.dumps(record) + "\n")

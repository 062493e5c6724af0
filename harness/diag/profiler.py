"""A torch.profiler trace of chosen steps, with each scope as a `record_function` range."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from torch.profiler import profile, record_function

from harness.diag.diagnostic import DiagnosticContext, StepTracer
from harness.engine.observer import StepRecord, TableRows
from harness.trace import Listener, listening

_OPERATORS_SHOWN = 30


class _ScopeRanges(Listener):
    def __init__(self) -> None:
        self._open: list[record_function] = []

    def enter(self, name: str) -> None:
        self._open.append(record_function(name).__enter__())

    def exit(self, name: str) -> None:
        self._open.pop().__exit__(None, None, None)


class Profiler(StepTracer):
    name, key = "The profiler", "diag.profiler.steps"

    def __init__(self, context: DiagnosticContext, steps: list[int]) -> None:
        super().__init__(context, steps)
        self.operators: TableRows = []  # of the last step that was profiled, the longest first
        self._configured = tuple(steps)  # a trace of a slow rank adds others

    @contextmanager
    def tracing(self, step: int) -> Iterator[None]:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or each rank prints a line as it starts and stops
        with profile(record_shapes=True, profile_memory=True, acc_events=True) as profiler, listening(_ScopeRanges()):
            yield
        profiler.export_chrome_trace(str(self.context.folder.profile(step)))
        rows = [
            {
                "operator": event.key,
                "calls": event.count,
                "self_host_ms": event.self_cpu_time_total / 1e3,
                "self_device_ms": event.self_device_time_total / 1e3,
            }
            for event in profiler.key_averages()
            if not event.is_user_annotation
        ]
        self.operators = sorted(rows, key=lambda row: (row["self_device_ms"], row["self_host_ms"]), reverse=True)

    def observe(self, record: StepRecord) -> None:
        if record.step in self._configured:
            record.tables["profiler/operators"] = self.operators[:_OPERATORS_SHOWN]
            record.notes.append(f"Profile: open {self.context.folder.profile(record.step)} in Perfetto.")

    def why_no_output(self) -> str | None:
        return None if self.context.folder.profiles() or not self._configured else self.why_not_traced()

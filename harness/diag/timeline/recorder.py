"""Keeps each rank's last few steps, scope by scope, in its `timeline.json`."""

import json
from collections import deque

from harness.diag.clock import StepClock, StepTiming
from harness.diag.diagnostic import Diagnostic, DiagnosticContext
from harness.diag.timeline.merge import FORMAT_VERSION
from harness.engine.observer import StepRecord
from harness.io.files import write_atomic

_STEPS = 3


class TimelineRecorder(Diagnostic):
    name = "The timeline"

    def __init__(self, context: DiagnosticContext, clock: StepClock, interval: int) -> None:
        super().__init__(context)
        self._clock, self._interval = clock, interval
        self._recent: deque[tuple[int, StepTiming]] = deque(maxlen=_STEPS)

    def observe(self, record: StepRecord) -> None:
        if record.step > self.context.done and record.step not in self.context.traced:
            self._recent.append((record.step, self._clock.last))
        if record.step % self._interval == 0:
            self._write()

    def finish(self, error: BaseException | None) -> None:
        if error is None and not self.disabled:  # after an error, a device's events may never complete
            self._write()

    def _write(self) -> None:
        steps = [
            {"step": step, "spans": [[phase, scopes[-1:], ns // 1000] for (phase, scopes), ns in timing.spans()]}
            for step, timing in self._recent
        ]
        if steps:
            self.context.folder.path.mkdir(parents=True, exist_ok=True)
            record = {"version": FORMAT_VERSION, "world_size": self.context.world.size, "steps": steps}
            write_atomic(self.context.folder.timeline, json.dumps(record))

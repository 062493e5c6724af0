"""Runs garbage collection on all ranks at the same step, so that their pauses overlap instead of adding up."""

import gc
import time

from harness.diag.diagnostic import Diagnostic, DiagnosticContext
from harness.engine.observer import StepRecord


class SyncedGc(Diagnostic):
    name = "Synchronised garbage collection"

    def __init__(self, context: DiagnosticContext, every: int) -> None:
        super().__init__(context)
        self._every = every

    def start(self) -> None:
        if gc.isenabled():
            self.resources.callback(gc.enable)
        self.resources.callback(gc.unfreeze)
        gc.disable()
        gc.collect()
        gc.freeze()  # objects that survive set-up need not be scanned again

    def observe(self, record: StepRecord) -> None:
        if record.step % self._every == 0:
            started = time.perf_counter()
            gc.collect()
            record.numbers["time/gc"] = time.perf_counter() - started

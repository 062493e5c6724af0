"""Delays that the step clock counts and nobody waits for.

Tests of whom the detector blames make faults a minute long, so that no pause of a busy machine can change a verdict.
"""

import time
from contextlib import contextmanager
from unittest.mock import patch


class _Time:
    skipped_ns = 0

    def perf_counter_ns(self):
        return time.perf_counter_ns() + self.skipped_ns

    def perf_counter(self):
        return self.perf_counter_ns() / 1e9

    def sleep(self, seconds):
        self.skipped_ns += round(seconds * 1e9)


@contextmanager
def pretended_delays():
    """Yields the `sleep` that the drills then use too."""
    pretended = _Time()
    with patch("harness.diag.clock.time", pretended), patch("harness.diag.faults.time", pretended):
        yield pretended.sleep

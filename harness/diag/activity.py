"""Where the wall time goes: start-up, steps, evaluation, saving. Imports no torch."""

import time
from collections import defaultdict

from harness.trace import Listener

_ACTIVITIES = ("step", "evaluate", "observe", "checkpoint", "export")


class ActivityClock(Listener):
    """Seconds on the host in each of those scopes, the innermost one counting. The rest is under `outside`."""

    def __init__(self, outside: str) -> None:
        self.outside = outside
        self._open: list[str] = []
        self._since = time.monotonic()
        self._seconds: defaultdict[str, float] = defaultdict(float)

    def enter(self, name: str) -> None:
        if name in _ACTIVITIES:
            self._charge()
            self._open.append(name)

    def exit(self, name: str) -> None:
        if name in _ACTIVITIES:
            self._charge()
            self._open.pop()

    def take(self) -> defaultdict[str, float]:
        """The seconds since the last call."""
        self._charge()
        seconds, self._seconds = self._seconds, defaultdict(float)
        return seconds

    def _charge(self) -> None:
        now = time.monotonic()
        self._seconds[self._open[-1] if self._open else self.outside] += now - self._since
        self._since = now

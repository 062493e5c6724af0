"""SIGTERM, SIGUSR1 and Ctrl-C: at once while a job starts, and at the end of a step once it trains."""

import signal
import time
from types import FrameType
from typing import Any, Self

STOPPED_BY = "stopped by "
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_ECHO_SECONDS = 2.0  # one Ctrl-C may arrive twice: from the terminal, and from torchrun


class Interrupted(BaseException):
    def __init__(self, name: str) -> None:
        super().__init__(f"{STOPPED_BY}{name}")


class StopSignals:
    def __init__(self) -> None:
        self.received: str | None = None
        self.deferred = False  # whether a signal is only noted; a second Ctrl-C is always obeyed
        self._received_at = 0.0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self._handlers = {number: signal.signal(number, self._handle) for number in _SIGNALS}
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _: FrameType | None) -> None:
        insists = number == signal.SIGINT and self.received and time.monotonic() - self._received_at > _ECHO_SECONDS
        if self.received is None or insists:
            self.received, self._received_at = signal.Signals(number).name, time.monotonic()
        if insists or not self.deferred:
            self.deferred = True
            raise Interrupted(self.received)

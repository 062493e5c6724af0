"""The signals that ask a run to save and stop. Imports no torch."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

STOPPED_BY = "stopped by "
_DUPLICATE_SECONDS = 2.0  # one Ctrl-C may arrive twice: from the terminal, and from torchrun


def stop_signals() -> list[signal.Signals]:
    """SIGHUP is left out where it is ignored, as under `nohup`. Slurm and submitit warn with SIGUSR1 and SIGUSR2."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, *hang_up]


class Interrupted(BaseException):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{STOPPED_BY}{cause}")
        self.cause = cause


class StopSignals:
    """A stop signal raises at once while a job starts, and is deferred to a step's end once it trains."""

    def __init__(self) -> None:
        self.received: str | None = None  # a signal's name, or the cause given to `request`
        self.deferred = False  # whether a signal is only recorded; a second Ctrl-C is always obeyed
        self._received_at = 0.0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self._handlers = {number: signal.signal(number, self._handle) for number in stop_signals()}
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def request(self, cause: str) -> None:
        """Stop as for a signal. Any thread may call it."""
        self.received = self.received or cause
        if not self.deferred:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _handle(self, number: int, _: FrameType | None) -> None:
        is_repeat = (
            number == signal.SIGINT and self.received and time.monotonic() - self._received_at > _DUPLICATE_SECONDS
        )
        if self.received is None or is_repeat:
            self.received, self._received_at = signal.Signals(number).name, time.monotonic()
        if is_repeat or not self.deferred:
            self.deferred = True
            raise Interrupted(self.received)

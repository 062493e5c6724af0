"""Waiting with a limit for calls that have none of their own."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")
_SLICE_SECONDS = 0.1


class CallThread:
    """Makes calls in order on a daemon thread. Unlike an executor's, one that is stuck does not hold up the exit."""

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        self._calls.put((future := Future[T](), call))
        return future

    def close(self) -> None:
        """The thread ends after the calls submitted so far."""
        self._calls.put(None)

    def _work(self) -> None:
        while entry := self._calls.get():
            future, call = entry
            try:
                future.set_result(call())
            except BaseException as error:  # `result()` raises it
                future.set_exception(error)
            del entry, future, call  # or they would live until the next call


def in_background(name: str, call: Callable[[], T]) -> Future[T]:
    thread = CallThread(name)
    future = thread.submit(call)
    thread.close()
    return future


def completes_within(future: Future[Any], seconds: float) -> bool:
    """Time in which this process was suspended, or another thread held the GIL, does not count."""
    return any(wait([future], _SLICE_SECONDS).done for _ in range(max(1, round(seconds / _SLICE_SECONDS))))

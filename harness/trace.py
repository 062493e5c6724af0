"""What the process is doing right now. Any code may say so here; diagnostics and the console listen."""

from collections.abc import Iterator
from contextlib import contextmanager


class Listener:
    def enter(self, name: str) -> None:
        """A scope opens."""

    def exit(self, name: str) -> None:
        """The innermost scope closes."""

    def progress(self, task: str, done: int, total: int) -> None:
        """A long task has advanced."""


_listeners: list[Listener] = []


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def scope(name: str) -> Iterator[None]:
    """Name a stretch of the training thread's time. Scopes nest; background threads must not open them."""
    listeners = tuple(_listeners)
    for listener in listeners:
        listener.enter(name)
    try:
        yield
    finally:
        for listener in reversed(listeners):
            listener.exit(name)


def progress(task: str, done: int, total: int) -> None:
    """Report on a long task, in any unit. The task is over when `done` reaches `total`."""
    for listener in _listeners:
        listener.progress(task, done, total)

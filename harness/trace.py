"""`scope()` and `progress()`, which any code may call. Diagnostics and the console subscribe as a `Listener`."""

from collections.abc import Iterator
from contextlib import ContextDecorator, contextmanager
from typing import Self


class Listener:
    def enter(self, name: str) -> None:
        """A scope opens."""

    def exit(self, name: str) -> None:
        """The innermost scope closes."""

    def failing(self, error: BaseException) -> None:
        """`error` is about to close the innermost scope."""

    def progress(self, task: str, done: int, total: int) -> None:
        """A long task has advanced."""


_listeners: list[Listener] = []


@contextmanager
def listening(listener: Listener, *, first: bool = False) -> Iterator[None]:
    """Listeners hear of a scope's start in their order, and of its end in reverse."""
    _listeners.insert(0 if first else len(_listeners), listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


class scope(ContextDecorator):
    """Name a section of the training thread's code, as `with scope("name"):` or as the decorator `@scope("name")`.

    Scopes nest. Background threads must not open them.
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError('A scope needs a name: write @scope("name") or `with scope("name"):`.')
        self._name = name

    def __enter__(self) -> None:
        self._listeners = tuple(_listeners)
        for listener in self._listeners:
            listener.enter(self._name)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            for listener in reversed(self._listeners):
                listener.failing(error)
        for listener in reversed(self._listeners):
            listener.exit(self._name)

    def _recreate_cm(self) -> Self:
        """A decorated function may call itself, so each call gets a scope of its own."""
        return type(self)(self._name)


def progress(task: str, done: int, total: int) -> None:
    """Report on a long task, in any unit. The task is over when `done` reaches `total`."""
    for listener in _listeners:
        listener.progress(task, done, total)

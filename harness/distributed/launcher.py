"""The launcher, which may be killed or suspended while its ranks go on, and the key-value store that it hosts.

torch's store client waits for ever for a server that is suspended, so every call to it is made on another thread.
Importing this module imports no torch.
"""

import atexit
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from harness.errors import UserError
from harness.timeouts import CallThread, completes_within, in_background

if TYPE_CHECKING:
    from torch.distributed import Store

T = TypeVar("T")
log = logging.getLogger(__name__)

ANSWER_SECONDS = 5.0
EXIT = "the launcher's exit"  # what a run was stopped by
_POLL_SECONDS = 0.5


class StoreUnavailableError(Exception):
    pass


class LauncherLostError(UserError):
    pass


class LimitedStore:
    """A connection whose calls return within `ANSWER_SECONDS`, and fail at once while an earlier one is overdue."""

    def __init__(self, connect: Callable[[], "Store"]) -> None:
        self._thread = CallThread("store")
        self._store = self._thread.submit(connect)
        self._overdue: Future[Any] | None = None
        self.is_closed = False  # by the server
        weakref.finalize(self, self._thread.close)

    def call(self, operation: Callable[["Store"], T]) -> T:
        from torch.distributed import DistError

        if self.is_closed or (self._overdue and not self._overdue.done()):
            raise StoreUnavailableError
        answer = self._thread.submit(lambda: operation(self._store.result()))
        if not completes_within(answer, ANSWER_SECONDS):
            self._overdue = answer
            raise StoreUnavailableError
        try:
            return answer.result()
        except DistError as error:
            self.is_closed = True
            log.info("The connection to the store has ended: %s", str(error).partition("\n")[0])
            raise StoreUnavailableError from error


class Launcher:
    """There is one per process, `LAUNCHER`. Once its store is in use, a thread watches torchrun until the exit."""

    def __init__(self) -> None:
        self.timeout = 300.0  # seconds of silence after which `wait_for` gives up
        self._rank_process, self._parent = os.getpid(), os.getppid()
        self._has_exited, self._silent_seconds = False, 0.0
        self._on_exit: Callable[[str], None] | None = None
        self._exiting = threading.Event()

    def enter_child(self, timeout: float) -> None:
        """In the process of a sweep's job, whose parent is the rank that torchrun started."""
        self._inherited = vars(self).pop("_connection", None)  # kept, since its teardown would wait for a lost thread
        self.timeout, self._rank_process, self._exiting = timeout, os.getppid(), threading.Event()
        self._parent = _parent_of(self._rank_process)

    def store(self) -> "Store":
        """Its calls have no limit, so make them inside `wait_for`."""
        return self._connection.result()

    def wait_for(self, rendezvous: Callable[[], T]) -> T:
        """For work that needs the store, such as creating a process group."""
        from torch.distributed import DistError

        result = in_background("rendezvous", rendezvous)
        while not completes_within(result, _POLL_SECONDS):
            self.raise_if_lost()
        if isinstance(result.exception(), DistError):
            self._exiting.wait(3 * _POLL_SECONDS)  # for the watcher to see why
            self.raise_if_lost()
        return result.result()

    def close_group(self, destroy: Callable[[], None]) -> None:
        """NCCL's teardown joins a thread that polls the store, so with a silent launcher it gets a limit."""
        if not self._silent_seconds:
            destroy()
        elif completes_within(closing := in_background("teardown", destroy), ANSWER_SECONDS):
            closing.result()
        else:
            _warn_on_node("The process group could not be closed without the launcher.")

    @contextmanager
    def on_exit(self, stop: Callable[[str], None]) -> Iterator[None]:
        """`stop` is called on another thread, with `EXIT`."""
        self._on_exit = stop
        try:
            yield
        finally:
            self._on_exit = None

    @cached_property
    def _connection(self) -> "Future[Store]":
        import torch.distributed as dist

        connection = in_background("connect", lambda: dist.PrefixStore("lockstep", next(dist.rendezvous("env://"))[0]))
        probe = None
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # otherwise rank 0 hosts the store
            probe = LimitedStore(lambda: connection.result().clone())  # type: ignore[attr-defined]
        watcher = threading.Thread(target=self._watch, args=(probe,), name="launcher", daemon=True)
        watcher.start()
        atexit.register(watcher.join, 2 * _POLL_SECONDS)  # a call that returns during Python's shutdown aborts it
        atexit.register(self._exiting.set)
        return connection  # type: ignore[return-value]

    def _watch(self, probe: LimitedStore | None) -> None:
        has_warned = self._rank_process != os.getpid()  # a job's process leaves that to its parent
        while not self._exiting.wait(_POLL_SECONDS):
            try:
                if probe:
                    probe.call(lambda store: store.check(["stamp"]))
                self._silent_seconds = 0.0
            except StoreUnavailableError:
                self._silent_seconds = max(self._silent_seconds + _POLL_SECONDS, ANSWER_SECONDS)
            is_orphan = "TORCHELASTIC_RUN_ID" in os.environ and _parent_of(self._rank_process) != self._parent
            self._has_exited = is_orphan or (probe is not None and probe.is_closed)
            if self._has_exited and (stop := self._on_exit):
                _warn_on_node("The launcher has exited, so the ranks save and stop.")
                stop(EXIT)
                return
            if self._silent_seconds and not (has_warned or self._has_exited):
                has_warned = True
                _warn_on_node(
                    f"The launcher has not answered for {ANSWER_SECONDS:g} s; is it suspended? A job under way goes on."
                )

    def raise_if_lost(self) -> None:
        if self._has_exited or self._silent_seconds > self.timeout:
            raise self.lost("has exited" if self._has_exited else f"has not answered for {self.timeout:g} s")

    @staticmethod
    def lost(problem: str) -> LauncherLostError:
        return LauncherLostError(
            f"The launcher {problem}, and the ranks cannot start a job without it. What they have saved is intact. "
            "Launch again, into the same folder."
        )


def prints_for_its_node() -> bool:
    """Rank 0 of a job that runs beside others need not be the node's first."""
    return "0" in (os.environ.get("LOCAL_RANK", "0"), os.environ.get("RANK"))


def _parent_of(process: int) -> int:
    return int(Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[1])


def _warn_on_node(message: str) -> None:
    log.log(logging.WARNING if prints_for_its_node() else logging.INFO, message)


LAUNCHER = Launcher()

"""W&B's service process, `wandb-core`. Its client waits for it for ever, so every call gets a limit here."""

import logging
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from harness.timeouts import completes_within, in_background

T = TypeVar("T")
log = logging.getLogger(__name__)

_TEARDOWN_SECONDS = 5.0


class ServiceStalledError(Exception):
    pass


def call(function: Callable[[], T], seconds: float) -> T:
    result = in_background("wandb-call", function)
    if not completes_within(result, seconds):
        raise ServiceStalledError(f"its service did not answer within {seconds:g} s")
    return result.result()


def shut_down(*, kill: bool) -> None:
    """The next job then starts a new service, and the exit has none to wait for."""
    import wandb

    if kill:
        _kill()
    elif wandb.run is not None:  # the user's own, which shares the service
        return
    try:
        call(wandb.teardown, _TEARDOWN_SECONDS)
    except (Exception, SystemExit) as error:  # it exits with the status of a service that died
        log.info("W&B's service did not end cleanly: %r", error)
        _kill()


def _kill() -> None:
    os.environ.pop("WANDB_SERVICE", None)  # its address
    for pid in _services():
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def _services() -> Iterator[int]:
    """This process's own. The client has no public handle on it."""
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # a process that has just ended
            pid, is_service, rest = path.read_text(errors="replace").partition(" (wandb-core) ")
            if is_service and int(rest.split()[1]) == os.getpid():
                yield int(pid)

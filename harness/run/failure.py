"""How a job ends early, by a signal or an error. The rank that failed first prints the cause; its peers only log."""

import errno
import logging
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self

from torch.distributed import DistError

from harness.config.record import redact
from harness.distributed.world import World
from harness.errors import UserError

STOPPED_BY = "stopped by "
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_DUPLICATE_SECONDS = 2.0  # one Ctrl-C may arrive twice: from the terminal, and from torchrun
log = logging.getLogger(__name__)

_BROKEN_COLLECTIVE = re.compile(r"Connection (closed|reset) by peer|Timed out waiting|Broken pipe|pair closure")


class Interrupted(BaseException):
    def __init__(self, name: str) -> None:
        super().__init__(f"{STOPPED_BY}{name}")


class StopSignals:
    """SIGTERM, SIGUSR1 and Ctrl-C raise at once while a job starts, and are deferred to a step's end once it trains."""

    def __init__(self) -> None:
        self.received: str | None = None
        self.deferred = False  # whether a signal is only recorded; a second Ctrl-C is always obeyed
        self._received_at = 0.0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self._handlers = {number: signal.signal(number, self._handle) for number in _SIGNALS}
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _: FrameType | None) -> None:
        is_repeat = (
            number == signal.SIGINT and self.received and time.monotonic() - self._received_at > _DUPLICATE_SECONDS
        )
        if self.received is None or is_repeat:
            self.received, self._received_at = signal.Signals(number).name, time.monotonic()
        if is_repeat or not self.deferred:
            self.deferred = True
            raise Interrupted(self.received)


class JobEndedError(Exception):
    """The cause has been shown already. The message names it, and the rank it came from."""

    @property
    def signal(self) -> str | None:
        cause = str(self).partition(": ")[2]
        return cause.removeprefix(STOPPED_BY) if cause.startswith(STOPPED_BY) else None

    @property
    def status(self) -> str:
        return "stopped" if self.signal else "failed"


@contextmanager
def reporting_failure(world: World, signals: StopSignals, find_lost_rank: Callable[[], str | None]) -> Iterator[None]:
    """Turns any error or stop signal into `JobEndedError`. `find_lost_rank` reports a dead or stuck peer."""
    try:
        yield
    except (Exception, Interrupted) as error:
        signals.deferred = True  # torchrun sends SIGTERM once any rank leaves, while this one closes its files
        cause = _report(error, world, find_lost_rank)
        world.close_connections()
        raise JobEndedError(cause) from None


def is_broken_collective(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and _BROKEN_COLLECTIVE.search(str(error)) is not None


def expected_message(error: BaseException) -> str | None:
    """None for an error that needs its traceback."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return (
            f"The disk is full, so {error.filename or 'a file of the run'} could not be written. Earlier checkpoints "
            "are intact. Free some space, and continue with resume=RUN."
        )
    return str(error) if isinstance(error, UserError | Interrupted) else None


def _report(error: BaseException, world: World, find_lost_rank: Callable[[], str | None]) -> str:
    expected = expected_message(error)
    description = expected or f"{type(error).__name__}: {error}"
    log.error("%s", description, exc_info=None if expected else error)
    try:
        if is_broken_collective(error) and not world.first_failure() and (verdict := find_lost_rank()):
            return verdict
        if not world.announce_failure(description):
            return str(world.first_failure())
    except DistError as lost:
        log.error("The launcher's store is gone, so the peers were not told: %s", lost)

    if isinstance(error, Interrupted):
        message = f"The run was {description}."
    elif expected:
        message = f"Error: {description}"
    else:
        message = f"Rank {world.rank} failed:\n{''.join(traceback.format_exception(error))}"
    print(redact(message), file=sys.stderr, flush=True)
    return f"rank {world.rank}: {description}"

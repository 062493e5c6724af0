"""How a job ends badly: the rank that failed first speaks, and its peers keep their broken connections quiet."""

import logging
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from torch.distributed import DistError

from harness.errors import UserError
from harness.run.redact import redact
from harness.world import World

log = logging.getLogger(__name__)

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_STOPPED = "stopped by "


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        super().__init__(f"{_STOPPED}{signal.Signals(number).name}")


class JobEndedError(Exception):
    """The cause has been shown already. The message names it, and the rank it came from."""

    @property
    def status(self) -> str:
        return "stopped" if str(self).partition(": ")[2].startswith(_STOPPED) else "failed"


@contextmanager
def restoring_signals() -> Iterator[None]:
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextmanager
def reporting_failure(world: World) -> Iterator[None]:
    """Turns any error or stop signal into `JobEndedError`.

    After a failure SIGTERM stays ignored, because torchrun sends it as soon as one rank leaves, while this one
    may still be closing its files. Use `restoring_signals` around that clean-up.
    """
    for number in _SIGNALS:
        signal.signal(number, _interrupt)
    try:
        yield
    except (Exception, Interrupted) as error:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        cause = _report(error, world)
        world.hang_up()
        raise JobEndedError(cause) from None


def _interrupt(number: int, _: FrameType | None) -> None:
    for each in _SIGNALS:  # Ctrl-C arrives twice: from the terminal, and from torchrun
        signal.signal(each, signal.SIG_IGN)
    raise Interrupted(number)


def _report(error: BaseException, world: World) -> str:
    expected = isinstance(error, UserError | Interrupted)
    description = str(error) if expected else f"{type(error).__name__}: {error}"
    log.error("%s", description, exc_info=None if expected else error)
    try:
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

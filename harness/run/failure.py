"""How a job ends badly: the rank that failed first speaks, and its peers keep their broken connections quiet."""

import errno
import logging
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch.distributed import DistError

from harness.errors import UserError
from harness.run.redact import redact
from harness.run.signals import STOPPED_BY, Interrupted, StopSignals
from harness.world import World

log = logging.getLogger(__name__)

_BROKEN_COLLECTIVE = re.compile(r"Connection (closed|reset) by peer|Timed out waiting|Broken pipe|pair closure")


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
def reporting_failure(world: World, signals: StopSignals, roll_call: Callable[[], str | None]) -> Iterator[None]:
    """Turns any error or stop signal into `JobEndedError`. `roll_call` names, and shows, a peer that is lost."""
    try:
        yield
    except (Exception, Interrupted) as error:
        signals.deferred = True  # torchrun sends SIGTERM once any rank leaves, while this one closes its files
        cause = _report(error, world, roll_call)
        world.hang_up()
        raise JobEndedError(cause) from None


def is_broken_collective(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and _BROKEN_COLLECTIVE.search(str(error)) is not None


def describe(error: BaseException) -> str | None:
    """None for an error that needs its traceback."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return (
            f"The disk is full, so {error.filename or 'a file of the run'} could not be written. Earlier checkpoints "
            "are whole. Make room, and go on with resume=RUN."
        )
    return str(error) if isinstance(error, UserError | Interrupted) else None


def _report(error: BaseException, world: World, roll_call: Callable[[], str | None]) -> str:
    expected = describe(error)
    description = expected or f"{type(error).__name__}: {error}"
    log.error("%s", description, exc_info=None if expected else error)
    try:
        if is_broken_collective(error) and not world.first_failure() and (verdict := roll_call()):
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

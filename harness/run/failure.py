"""How a job ends early, by a signal or an error. The rank that failed first prints the cause; its peers only log."""

import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.config.compose import resume_command
from harness.distributed.world import World, is_broken_collective
from harness.errors import UserError
from harness.io.files import out_of_space
from harness.run.signals import STOPPED_BY, Interrupted, StopSignals
from harness.terminal import say

log = logging.getLogger(__name__)


class JobEndedError(Exception):
    """The cause has been shown already. The message names it, and the rank it came from."""

    @staticmethod
    def behind(error: BaseException | None) -> "JobEndedError | None":
        """The one that was being handled when `error` arose, such as from a file that could not be closed."""
        return error if error is None or isinstance(error, JobEndedError) else JobEndedError.behind(error.__context__)

    @property
    def signal(self) -> str | None:
        cause = str(self).partition(": ")[2]
        return cause.removeprefix(STOPPED_BY) if cause.startswith(STOPPED_BY) else None

    @property
    def status(self) -> str:
        return "stopped" if self.signal else "failed"


@contextmanager
def reporting_failure(
    world: World, signals: StopSignals, run: Path, find_lost_rank: Callable[[], str | None]
) -> Iterator[None]:
    """Turns any error or stop signal into `JobEndedError`. `find_lost_rank` reports a dead or stuck peer."""
    try:
        yield
    except (Exception, Interrupted) as error:
        signals.deferred = True  # torchrun sends SIGTERM once any rank leaves, while this one closes its files
        cause = _report(error, world, run, find_lost_rank)
        world.close_connections()
        raise JobEndedError(cause) from None


def expected_message(error: BaseException, run: Path) -> str | None:
    """None for an error that needs its traceback."""
    if isinstance(error, UserError | Interrupted):
        return str(error)
    if reason := out_of_space(error):
        return (
            f"{getattr(error, 'filename', None) or 'A file of the run'} could not be written: {reason}. Earlier "
            f"checkpoints are intact. Make room on the disk, then continue with:\n  {resume_command(run)}"
        )
    return None


def lost_peer_message(error: BaseException) -> str:
    is_late = "Timed out" in str(error)
    return "Another rank did not arrive within train.timeout." if is_late else "Another rank has died, or was killed."


def _report(error: BaseException, world: World, run: Path, find_lost_rank: Callable[[], str | None]) -> str:
    expected = expected_message(error, run)
    description = expected or f"{type(error).__name__}: {error}"
    log.error("%s", description, exc_info=None if expected else error)
    if is_broken_collective(error) and not world.first_failure() and (verdict := find_lost_rank()):
        return verdict
    if is_broken_collective(error):  # with no watchdog, as early in start-up
        expected = description = lost_peer_message(error)
    if not world.announce_failure(description):
        return world.first_failure() or f"rank {world.rank}: {description}"

    if isinstance(error, Interrupted):
        say(f"The run was {description}.")
    elif expected:
        say(f"Error: {description}")
    else:
        say(f"Rank {world.rank} failed:\n{''.join(traceback.format_exception(error))}")
    return f"rank {world.rank}: {description}"

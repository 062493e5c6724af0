"""When a trainer is saved, and how it is restored. Every rank calls every function and method here."""

import logging
import math
import shutil
import time
from collections.abc import Callable
from contextlib import closing
from typing import NoReturn, Self

from harness.config.compose import resume_command
from harness.distributed.world import World
from harness.engine.config import CheckpointConfig
from harness.engine.metrics import MetricAccumulator
from harness.engine.observer import Control, Counters, Requests, StepRecord
from harness.engine.saver import AsyncSaver
from harness.engine.trainer import Trainer
from harness.errors import UserError
from harness.io.checkpoints import STABLE, UNREPORTED, Checkpoint, CheckpointDir
from harness.terminal import shown_path
from harness.trace import scope

log = logging.getLogger(__name__)

_LAST_SAVE_SECONDS = 15.0  # how long a failed job waits for a save in progress; torchrun kills it after 30


class CheckpointManager(Control):
    """Decides between steps when the run saves and when it stops."""

    def __init__(
        self,
        trainer: Trainer,
        directory: CheckpointDir,
        config: CheckpointConfig,
        *,
        spare: CheckpointDir,  # for a checkpoint that does not fit in `directory`
        quality: tuple[str, bool],  # the metric that picks the best checkpoint, and whether higher is better
        stop_after: int | None,
        requested: Callable[[], Requests],  # of this rank, by a signal or by the user
    ) -> None:
        self._config, self._steps, self._directory = config, trainer.steps, directory
        self._unreported_step = trainer.unreported and trainer.unreported.step
        self._stop_after, self._requested = stop_after, requested
        self._prune: Callable[[int], None] = lambda keep: directory.prune(keep, *quality)
        self._saver = AsyncSaver(trainer, directory, spare, prune=lambda: self._prune(config.keep))
        self._saved_at, self._is_main = time.monotonic(), trainer.world.is_main
        optim = trainer.optimizer.config
        self._stable_step = optim.decay_start(trainer.steps) if optim.schedule == "wsd" else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._saver.join(_LAST_SAVE_SECONDS)

    def requests(self) -> Requests:
        minutes = self._config.minutes
        overdue = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        asked = self._requested()
        return asked._replace(stop=asked.stop or self._saver.problem is not None, save=asked.save or overdue)

    def save_or_stop(self, record: StepRecord) -> bool:
        config, requests, is_last = self._config, record.requests, record.step == self._steps
        stops = not is_last and (requests.stop or record.step == self._stop_after)
        due = requests.save or (config.every > 0 and record.step % config.every == 0)
        may_go_on = config.every > 0 and config.keep_finished  # whether the run is to keep what makes it longer
        saves = stops or (due and (config.keep_finished or not is_last))
        saves |= may_go_on and record.step == self._stable_step and not is_last
        problem = self._saver.wait() if saves or is_last else None
        if problem.is_rescued if problem else saves:  # after a rescue the run ends, and has trained on meanwhile
            self._save(record)
        if (stops or is_last or problem) and (problem := self._saver.wait() or problem):
            raise self._error(problem.message)
        if is_last and may_go_on and not saves:  # the run has its export, so it finishes even if this fails
            self._save(record)
            if self._saver.wait() and self._is_main:
                log.warning("The last step could not be saved in the run's folder. logs/rank0.log has the cause.")
        return stops

    def _save(self, record: StepRecord) -> None:
        numbers = {name: value for name, value in record.numbers.items() if math.isfinite(value)}
        evaluation = {name: numbers[name] for name in numbers if name.startswith("eval/")}
        self._saver.save({"evaluation": evaluation, **({STABLE: True} if record.step == self._stable_step else {})})
        self._saved_at = time.monotonic()

    def export_failed(self, record: StepRecord, cause: str) -> NoReturn:
        if self._unreported_step == record.step:  # the export has failed again
            raise self._error(f"{cause} Step {record.step} is saved.")
        self._saver.wait()  # if that save failed, this one takes its place
        unreported = {name: getattr(record, name) for name in ("step", "epoch", "indices", "numbers", "alerts")}
        # An older checkpoint that this save would replace may go first, if there is no other room.
        self._saver.save({"evaluation": {}, UNREPORTED: unreported}, lambda: self._prune(max(self._config.keep - 1, 1)))
        problem = self._saver.wait()
        raise self._error(f"{cause} {problem.message if problem else f'Step {record.step} is saved.'}")

    def _error(self, problem: str) -> UserError:
        run = self._directory.path.parent
        return UserError(
            f"{problem} The disk of {shown_path(run)} has {shutil.disk_usage(run).free / 1e9:.2f} GB free. "
            f"Make room or fix the cause, then finish the run with:\n  {resume_command(run)}"
        )


def latest_intact(directory: CheckpointDir, world: World, named: int | None = None) -> Checkpoint | None:
    """None if nothing was ever saved. Newer checkpoints that are damaged are reported and renamed.

    With `named`, only the checkpoint of that step is tried.
    """
    if world.is_main:
        directory.discard_partials()
    damaged: dict[Checkpoint, str] = {}
    candidates = [each for each in directory.checkpoints() if named in (None, each.step)] if world.is_main else []
    for checkpoint in world.broadcast(candidates):
        with scope("checkpoint"):
            own = checkpoint.damage(world.rank, world.size)
            world.barrier("checking a checkpoint")
        if damage := next(filter(None, world.gather_all(own)), None):
            damaged[checkpoint] = f"{checkpoint.path} is damaged: {damage}."
            continue
        for newer, message in damaged.items() if world.is_main else ():
            log.warning("%s The checkpoint of step %d is used instead.", message, checkpoint.step)
            directory.set_aside(newer, "damaged")
        return checkpoint
    if damaged:
        raise UserError(
            f"{' '.join(damaged.values())} No intact checkpoint is left. Check that every node sees this folder, "
            f"restore one from a backup, or move {directory.path} away to train again from the start."
        )
    return None


def restore(trainer: Trainer, checkpoint: Checkpoint) -> None:
    from harness.engine.checkpoint_state import CheckpointReader  # takes a second to import

    if trainer.world.dp_size > 2 and not trainer.parallel.is_sharded:
        _rebuild_ddp_buckets(trainer)
    with scope("checkpoint"):
        CheckpointReader(checkpoint.path).restore(trainer.loss, trainer.optimizer)
        trainer.loss.after_restore()
        manifest = checkpoint.manifest()
        trainer.counters = Counters(**manifest["counters"])
        trainer.unreported = StepRecord(**manifest[UNREPORTED]) if UNREPORTED in manifest else None
        trainer.world.barrier("loading the checkpoint")


def _rebuild_ddp_buckets(trainer: Trainer) -> None:
    """DDP regroups its buckets after its first backward pass, which changes the order of sums from three ranks on.

    Running step 1 again, without its update, gives the resumed run the buckets of an uninterrupted one.
    """
    feed = trainer.training
    with closing(feed.loader.iterate(feed.plan.steps(1))) as shares:
        share = next(shares)
    trainer.accumulate(trainer.step_at(1, share), share, MetricAccumulator())
    trainer.optimizer.zero_grad()

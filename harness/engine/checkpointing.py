"""Saving and restoring a trainer. Every rank calls every function and method here."""

import dataclasses
import logging
import math
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist
from torch import Tensor

from harness.distributed.world import World
from harness.engine.config import CheckpointConfig
from harness.engine.metrics import MetricAccumulator
from harness.engine.observer import Control, Counters, Requests, StepRecord
from harness.engine.trainer import Trainer
from harness.errors import UserError
from harness.io.checkpoints import Checkpoint, CheckpointDir, describe_file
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
        quality: tuple[str, bool],  # the metric that picks the best checkpoint, and whether higher is better
        stop_after: int | None,
        stop_requested: Callable[[], bool],
    ) -> None:
        self._config, self._steps = config, trainer.steps
        self._stop_after, self._stop_requested = stop_after, stop_requested
        self._saver = _AsyncSaver(trainer, directory, prune=lambda: directory.prune(config.keep, *quality))
        self._saved_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._saver.join(_LAST_SAVE_SECONDS)

    def requests(self) -> Requests:
        minutes = self._config.minutes
        overdue = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        return Requests(stop=self._stop_requested() or self._saver.failure is not None, save=overdue)

    def save_or_stop(self, record: StepRecord, requests: Requests) -> bool:
        config, is_last = self._config, record.step == self._steps
        stops = not is_last and (requests.stop or record.step == self._stop_after)
        due = requests.save or (config.every > 0 and record.step % config.every == 0)
        if stops or (due and (config.keep_finished or not is_last)):
            self._saver.save({name: value for name, value in record.numbers.items() if name.startswith("eval/")})
            self._saved_at = time.monotonic()
        if stops or is_last:
            self._saver.wait()
        return stops


class _AsyncSaver:
    """Copies the state to the host and writes it on a thread: rank 0 alone under DDP, and every rank under FSDP.

    torch's `async_save` writes on a `ThreadPoolExecutor`, which the interpreter joins at exit. A failed job could then
    not exit while its write is stuck on a disk or a frozen peer, so this uses a daemon thread.
    """

    def __init__(self, trainer: Trainer, directory: CheckpointDir, prune: Callable[[], None]) -> None:
        self._trainer, self._world, self._directory, self._prune = trainer, trainer.world, directory, prune
        self._group = self._world.side_group() if trainer.parallel.is_sharded else None
        self._writer: threading.Thread | None = None
        self._pending = False
        self.failure: str | None = None  # of this rank's writer

    def save(self, evaluation: Mapping[str, float]) -> None:
        self.wait()
        self._pending, trainer = True, self._trainer
        if not (self._world.is_main or self._group):
            return
        with scope("checkpoint"):
            from harness.engine.checkpoint_state import tensors_of  # takes a second to import

            live = tensors_of(trainer.loss, trainer.optimizer.adamw)
            state = {key: tensor.to("cpu", copy=True) for key, tensor in live.items()}
        metadata = {
            "counters": dataclasses.asdict(trainer.counters),
            "evaluation": {name: value for name, value in evaluation.items() if math.isfinite(value)},
            "world_size": self._world.size,
        }
        self._writer = threading.Thread(target=self._write, args=(trainer.done, state, metadata), daemon=True)
        self._writer.start()

    def wait(self) -> None:
        """Wait until the last save is on disk. If it failed, all ranks raise."""
        if not self._pending:
            return
        self._pending = False
        with scope("checkpoint"):
            self.join(seconds=None)
            self._world.barrier("writing a checkpoint")
            if failure := next(filter(None, self._world.gather_all(self.failure)), None):
                raise UserError(failure)

    def join(self, seconds: float | None) -> None:
        """Waits for this rank's writer only, so it is safe after a failure."""
        if self._writer:
            self._writer.join(seconds)

    def _write(self, step: int, state: dict[str, Tensor], metadata: dict[str, Any]) -> None:
        from harness.engine.checkpoint_state import write

        partial = self._directory.partial(step)
        try:
            write(state, partial, self._group)
            state.clear()
            files = self._describe_files(partial)
            if self._world.is_main:
                log.info("Saved %s.", self._directory.publish(step, files, metadata).path)
                self._prune()
        except Exception as error:  # `wait` raises it, on all ranks
            self.failure = self._explain(step, error)
            log.exception("Saving step %d failed.", step)
            if self._world.is_main:
                shutil.rmtree(partial, ignore_errors=True)

    def _describe_files(self, folder: Path) -> dict[str, Any]:
        own = [*folder.glob(f"__{self._world.rank}_*"), *(folder.glob(".metadata") if self._world.is_main else ())]
        described: list[Any] = [{path.name: describe_file(path) for path in own}] * self._world.size
        if self._group:
            dist.all_gather_object(described, described[0], group=self._group)
        files = {name: description for part in described for name, description in part.items()}
        if self._world.is_main and (unseen := [name for name in files if not (folder / name).exists()]):
            raise OSError(f"rank 0 cannot see {unseen[0]}; under FSDP the run folder must be on shared storage")
        return files

    def _explain(self, step: int, error: Exception) -> str:
        run = self._directory.path.parent
        last = next(iter(self._directory.checkpoints()), None)
        return (
            f"The checkpoint of step {step} could not be written: {error}. The disk of {run} has "
            f"{shutil.disk_usage(run).free / 1e9:.2f} GB free. "
            f"{f'The checkpoint of step {last.step} is intact.' if last else 'There is no earlier one.'} "
            f"Free some space or fix the cause, and continue with resume={run}."
        )


def latest_intact(directory: CheckpointDir, world: World) -> Checkpoint | None:
    """None if nothing was ever saved. Newer checkpoints that are damaged are reported and renamed."""
    if world.is_main:
        directory.discard_partials()
    damaged: dict[Checkpoint, str] = {}
    for checkpoint in world.broadcast(directory.checkpoints() if world.is_main else []):
        with scope("checkpoint"):
            own = checkpoint.damage(world.rank, world.size)
            world.barrier("checking a checkpoint")
        if damage := next(filter(None, world.gather_all(own)), None):
            damaged[checkpoint] = f"{checkpoint.path} is damaged: {damage}."
            continue
        for newer, message in damaged.items() if world.is_main else ():
            log.warning("%s The checkpoint of step %d is used instead.", message, checkpoint.step)
            directory.mark_damaged(newer)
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
        CheckpointReader(checkpoint.path).restore(trainer.loss, trainer.optimizer.adamw)
        trainer.counters = Counters(**checkpoint.manifest()["counters"])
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

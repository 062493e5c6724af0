"""Writes a checkpoint in the background. Every rank calls every method here."""

import dataclasses
import logging
import shutil
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from torch import Tensor

from harness.distributed.staging import HostCopy
from harness.engine.trainer import Trainer
from harness.io.checkpoints import CheckpointDir
from harness.trace import scope

T = TypeVar("T")
log = logging.getLogger(__name__)


class SaveProblem(NamedTuple):
    message: str
    is_rescued: bool  # the checkpoint is intact, but not on the run's disk


class AsyncSaver:
    """Copies the state to the host and writes it on a thread: rank 0 alone under DDP, and every rank under FSDP.

    The next step's forward and backward passes overlap the copy. Only its optimiser step waits, since that is the first
    to change parameters and moments.

    torch's `async_save` writes on a `ThreadPoolExecutor`, which the interpreter joins at exit. A failed job could then
    not exit while its write is stuck on a disk or a frozen peer, so this uses a daemon thread.
    """

    def __init__(
        self, trainer: Trainer, directory: CheckpointDir, spare: CheckpointDir, prune: Callable[[], None]
    ) -> None:
        self._trainer, self._world, self._prune = trainer, trainer.world, prune
        self._directory, self._spare = directory, spare
        self._group = self._world.side_group() if trainer.parallel.is_sharded else None
        self._writer: threading.Thread | None = None
        self._pending = False
        self.problem: SaveProblem | None = None  # of this rank's writer
        self._staged = threading.Event()  # clear while the writer reads the live tensors
        self._staged.set()
        trainer.optimizer.before_step.append(self._wait_for_staging)

    def save(self, metadata: Mapping[str, Any], make_room: Callable[[], None] = lambda: None) -> None:
        """Call `wait` first. `metadata` goes into the manifest, and rank 0 calls `make_room` if the write fails."""
        self._pending, self.problem, trainer = True, None, self._trainer
        if not (self._world.is_main or self._group):
            return
        with scope("checkpoint"):
            from harness.engine.checkpoint_state import tensors_of  # takes a second to import

            live = tensors_of(trainer.loss, trainer.optimizer, copy_buffers=True)
            stage = partial(self._stage, list(live), HostCopy(list(live.values()), self._world.device))
        metadata = {"counters": dataclasses.asdict(trainer.counters), **metadata, "world_size": self._world.size}
        self._writer = threading.Thread(target=self._save, args=(trainer.done, stage, metadata, make_room), daemon=True)
        self._staged.clear()
        self._writer.start()

    def wait(self) -> SaveProblem | None:
        """Wait until the last save is on disk. If it had a problem, all ranks get it."""
        if not self._pending:
            return None
        self._pending = False
        with scope("checkpoint"):
            self.join(seconds=None)
            self._world.barrier("writing a checkpoint")
            return next(filter(None, self._world.gather_all(self.problem)), None)

    def join(self, seconds: float | None) -> None:
        """Waits for this rank's writer only, so it is safe after a failure."""
        if self._writer:
            self._writer.join(seconds)

    def _wait_for_staging(self) -> None:
        if not self._staged.is_set():
            with scope("checkpoint"):
                self._staged.wait()

    def _stage(self, keys: list[str], copy: HostCopy) -> dict[str, Tensor]:
        """If one rank fails all raise, or its peers would wait for it in the write."""
        state, failure = {}, None
        try:
            state = dict(zip(keys, copy.run(), strict=True))
        except Exception as error:  # as when pinned memory runs out
            log.exception("Copying the state to the host failed.")
            failure = f"rank {self._world.rank} could not copy its state to the host ({error})"
        finally:
            self._staged.set()
        if failure := next(filter(None, self._gather(failure)), None):
            raise RuntimeError(failure)
        return state

    def _save(
        self,
        step: int,
        stage: Callable[[], dict[str, Tensor]],
        metadata: Mapping[str, Any],
        make_room: Callable[[], None],
    ) -> None:
        try:
            directory, own_files = self._write_where_it_fits(step, stage(), make_room)
            files = self._all_files(own_files, directory.partial(step))
            if not self._world.is_main:
                return
            saved = directory.publish(step, files, metadata)
            log.info("Saved %s.", saved.path)
            if directory is self._directory:
                self._prune()
            else:
                self._directory.discard_rescued()
                self._directory.link(saved)
                message = f"Step {step} could not go in the run's folder, so it is saved in {saved.path}, and linked."
                self.problem = SaveProblem(message, is_rescued=True)
        except Exception as error:  # `wait` reports it, on all ranks
            log.exception("Saving step %d failed.", step)
            self._discard(step)
            last = next(iter(self._directory.checkpoints()), None)
            earlier = f"The checkpoint of step {last.step} is intact." if last else "There is no earlier one."
            message = f"The checkpoint of step {step} could not be written: {error}. {earlier}"
            self.problem = SaveProblem(message, is_rescued=False)

    def _write_where_it_fits(
        self, step: int, state: dict[str, Tensor], make_room: Callable[[], None]
    ) -> tuple[CheckpointDir, dict[str, Any]]:
        """Returns the place, and this rank's files in it."""
        from harness.engine.checkpoint_state import write

        try:
            return self._directory, write(state, self._directory.partial(step), self._group)
        except OSError as error:  # of any kind, since torch does not always say that the disk is full
            log.info("Step %d could not be saved in %s: %s", step, self._directory.path, error)
            first = error
        if self._world.is_main:
            make_room()
        for directory in (self._directory, self._spare):
            self._discard(step)
            if self._group:
                dist.barrier(self._group)
            try:  # with small files, for a limit on a file's size
                return directory, write(state, directory.partial(step), self._group, small_files=True)
            except OSError as error:
                log.info("Step %d could not be saved in %s either: %s", step, directory.path, error)
        raise first

    def _discard(self, step: int) -> None:
        for directory in (self._directory, self._spare) if self._world.is_main else ():
            shutil.rmtree(directory.partial(step), ignore_errors=True)

    def _gather(self, value: T) -> list[T]:
        """From every rank that writes."""
        if self._group is None:
            return [value]
        values = [value] * self._world.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def _all_files(self, own: dict[str, Any], folder: Path) -> dict[str, Any]:
        files = {name: description for part in self._gather(own) for name, description in part.items()}
        if self._world.is_main and (unseen := [name for name in files if not (folder / name).exists()]):
            raise OSError(f"rank 0 cannot see {folder / unseen[0]}; under FSDP that must be on shared storage")
        return files

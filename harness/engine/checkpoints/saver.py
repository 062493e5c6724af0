"""Saves in the background: the loop waits only for a copy to the host."""

import dataclasses
import logging
import math
import shutil
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from harness.engine.checkpoints.shelf import Shelf, describe_file
from harness.engine.trainer import Trainer
from harness.errors import UserError
from harness.trace import scope

log = logging.getLogger(__name__)


class Saver:
    """Every rank calls every method. Rank 0 alone writes a replicated model; all ranks write a sharded one."""

    def __init__(self, trainer: Trainer, shelf: Shelf, prune: Callable[[], None]) -> None:
        self._trainer, self._shelf, self._prune = trainer, shelf, prune
        self._world = trainer.parallel.world
        self._group = self._world.side_group() if trainer.parallel.is_sharded else None
        self._writer: threading.Thread | None = None
        self._unconfirmed = False
        self.failure: str | None = None  # of this rank's writer

    def save(self, evaluation: Mapping[str, float]) -> None:
        self.wait()
        self._unconfirmed = True
        if not (self._world.is_main or self._group):
            return
        with scope("checkpoint"):
            from harness.engine.checkpoints.state import tensors_of  # a second to import

            trainer = self._trainer
            live = tensors_of(trainer.parallel.loss, trainer.optimizer.adamw)
            state = {key: tensor.to("cpu", copy=True) for key, tensor in live.items()}
        facts = {
            "counters": dataclasses.asdict(trainer.counters),
            "evaluation": {name: value for name, value in evaluation.items() if math.isfinite(value)},
            "world_size": self._world.size,
        }
        # A daemon, so that a job whose peer has died can still exit.
        self._writer = threading.Thread(target=self._write, args=(trainer.done, state, facts), daemon=True)
        self._writer.start()

    def wait(self) -> None:
        """Until the last save is whole. If it failed, all ranks raise."""
        if not self._unconfirmed:
            return
        self._unconfirmed = False
        with scope("checkpoint"):
            self.join(seconds=None)
            self._world.meet("writing a checkpoint")
            if failure := next(filter(None, self._world.gather(self.failure)), None):
                raise UserError(failure)

    def join(self, seconds: float | None) -> None:
        """This rank's writer only, so it is safe after a failure."""
        if self._writer:
            self._writer.join(seconds)

    def _write(self, step: int, state: dict[str, Tensor], facts: dict[str, Any]) -> None:
        from harness.engine.checkpoints.state import write

        partial = self._shelf.partial(step)
        try:
            write(state, partial, self._group)
            state.clear()
            files = self._describe_files(partial)
            if self._world.is_main:
                log.info("Saved %s.", self._shelf.publish(step, files, facts).path)
                self._prune()
        except Exception as error:  # the training thread raises it, on all ranks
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
        run = self._shelf.path.parent
        last = next(iter(self._shelf.checkpoints()), None)
        return (
            f"The checkpoint of step {step} could not be written: {error}. The disk of {run} has "
            f"{shutil.disk_usage(run).free / 1e9:.2f} GB free. "
            f"{f'The checkpoint of step {last.step} is whole.' if last else 'There is no earlier one.'} "
            f"Make room or mend the cause, and go on with resume={run}."
        )

"""The straggler detector for a training loop of your own. It needs torch and numpy, and no config or run."""

import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from harness.config.check import check
from harness.diag.clock import COMPUTE, StepClock
from harness.diag.config import StragglerConfig, too_short_note
from harness.diag.diagnostic import DiagnosticContext
from harness.diag.stragglers.monitor import StragglerMonitor
from harness.distributed.waits import tracing_collectives
from harness.distributed.world import World
from harness.engine.observer import Observer, StepRecord
from harness.errors import UserError
from harness.io.files import truncate_after
from harness.io.run_folder import DiagDir
from harness.terminal import say
from harness.trace import scope

__all__ = ["StragglerWatch", "scope"]

B = TypeVar("B")


class StragglerWatch:
    """Enter it on every rank, once the process group exists. All ranks must take equally many steps.

    `model` gives the device, and lets the waits of DDP and FSDP2 be timed apart from the passes. `settings` are the
    keys of `diag.straggler`. All time outside `scope("data")`, `scope("wait")` and collectives counts as compute.
    """

    def __init__(self, folder: str | Path, model: nn.Module | None = None, **settings: Any) -> None:
        self.model, self._folder = model, DiagDir(Path(folder).expanduser())
        self._config = check(StragglerConfig, settings)
        if self._config.action != "alert":
            raise UserError(f"action={self._config.action} needs Lockstep's own loop. Drop it, and read `.report`.")
        self._monitor: StragglerMonitor | None = None
        self._entered: list[Observer] = []
        self._steps, self._continues = 0, False

    @property
    def report(self) -> dict[str, Any] | None:
        """On rank 0, the latest line of `stragglers.jsonl`."""
        return self._monitor.latest if self._monitor else None

    def continue_after(self, step: int) -> None:
        """Before entering, for a loop that resumes: steps count on from `step`, and later reports are replaced."""
        self._steps, self._continues = step, True

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._context = DiagnosticContext(self._join(), self._folder, self._steps)
            self._entered = [stack.enter_context(each) for each in self._observers(self._context, stack)]
            if self._entered:
                stack.enter_context(tracing_collectives(self.model))
            self._resources = stack.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._resources.__exit__(kind, error, traceback)
        late = {name: f"step {step}" for name, step in self._first_outputs().items() if self._steps < step}
        if error is None and self._context.world.is_main and (note := too_short_note(late)):
            say(note)

    @contextmanager
    def step(self, work: float = 1.0) -> Iterator[StepRecord]:
        """One training step. Give its `work`, such as tokens with padding, here or as the yielded record's `.work`."""
        record = StepRecord(step=self._steps + 1, work=work)
        with scope("step"):
            yield record
        self.complete(record)

    def steps(self, batches: Iterable[B], work: Callable[[B], float] = lambda _: 1.0) -> Iterator[B]:
        """Time each iteration of `for batch in watch.steps(loader)` as a step, and fetching the batch as `data`."""
        source = iter(batches)
        while True:
            with scope("step"):
                with scope("data"):
                    try:
                        batch = next(source)
                    except StopIteration:
                        return
                record = StepRecord(step=self._steps + 1, work=work(batch))
                yield batch
            self.complete(record)

    def complete(self, record: StepRecord) -> None:
        """After a `scope("step")` has ended. The diagnostics add their findings to `record`."""
        self._steps, record.work = record.step, float(record.work)
        with scope("observe"):
            for observer in self._entered:
                observer.on_step(record)
        for line in record.alerts + record.notes if self._context.world.is_main else ():
            say(line)

    def _join(self) -> World:
        default = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        devices = [each.device for each in self.model.parameters()] if self.model is not None else []
        world = World(device=devices[0] if devices else default)
        if dist.is_initialized():
            world.rank, world.size = dist.get_rank(), dist.get_world_size()
            world.host_group = None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")
        return world

    def _observers(self, context: DiagnosticContext, stack: ExitStack) -> Iterator[Observer]:
        if not self._config.active:
            return
        world = context.world
        hosts, exists = zip(*world.gather_all((socket.gethostname(), self._folder.timings.exists())), strict=True)
        if exists[0] and not self._continues:
            raise UserError(f"{self._folder.path} already holds a straggler report. Give StragglerWatch a new folder.")
        if world.is_main:
            truncate_after(self._folder.stragglers, context.done)
        yield (clock := StepClock(world.device, sections=self._config.times_sections))
        self._monitor = StragglerMonitor(context, self._config, clock, hosts, (*COMPUTE, "other"))
        yield self._monitor

    def _first_outputs(self) -> dict[str, int]:
        return {"a straggler report": self._config.interval} if self._config.active else {}

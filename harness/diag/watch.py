"""The straggler detector for a training loop of your own. It needs torch and numpy, and no config or run."""

import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from harness.config.check import check
from harness.diag.clock import COMPUTE, StepClock
from harness.diag.config import StragglerConfig
from harness.diag.diagnostic import DiagnosticContext
from harness.diag.stragglers.monitor import StragglerMonitor
from harness.distributed.world import World
from harness.engine.observer import StepRecord
from harness.errors import UserError
from harness.io.run_folder import DiagDir
from harness.terminal import say
from harness.trace import scope

__all__ = ["StragglerWatch", "scope"]

B = TypeVar("B")


class StragglerWatch:
    """Enter it on every rank, once the process group exists. All ranks must take equally many steps.

    `model` gives the device, and lets the wait for DDP's all-reduce be timed apart from the backward pass. `settings`
    are the keys of `diag.straggler`. All time outside `scope("data")` and `scope("wait")` counts as compute.
    """

    def __init__(self, folder: str | Path, model: nn.Module | None = None, **settings: Any) -> None:
        self._folder = DiagDir(Path(folder).expanduser())
        self._parameters = [each for each in model.parameters() if each.requires_grad] if model is not None else []
        self._config = check(StragglerConfig, settings)
        self._monitor: StragglerMonitor | None = None
        self._steps = 0

    @property
    def report(self) -> dict[str, Any] | None:
        """On rank 0, the latest line of `stragglers.jsonl`."""
        return self._monitor.latest if self._monitor else None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if self._config.active:
                self._begin(stack)
            self._resources = stack.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._resources.__exit__(kind, error, traceback)

    @contextmanager
    def step(self, work: float = 1.0) -> Iterator[StepRecord]:
        """One training step. Give its `work`, such as tokens with padding, here or as the yielded record's `.work`."""
        record = StepRecord(step=self._steps + 1, work=work)
        with scope("step"):
            yield record
        self._completed(record)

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
            self._completed(record)

    def _begin(self, stack: ExitStack) -> None:
        default = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        world = World(device=self._parameters[0].device if self._parameters else default)
        if dist.is_initialized():
            world.rank, world.size = dist.get_rank(), dist.get_world_size()
            world.host_group = None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")
        hosts, exists = zip(*world.gather_all((socket.gethostname(), self._folder.timings.exists())), strict=True)
        if exists[0]:
            raise UserError(f"{self._folder.path} already holds a straggler report. Give StragglerWatch a new folder.")
        clock = stack.enter_context(StepClock(world.device, sections=self._config.times_sections))
        context = DiagnosticContext(world, self._folder)
        monitor = StragglerMonitor(context, self._config, clock, hosts, (*COMPUTE, "other"))
        self._monitor = stack.enter_context(monitor)
        timer = stack.enter_context(_AllReduceTimer())
        for parameter in self._parameters:
            stack.enter_context(parameter.register_post_accumulate_grad_hook(timer.on_gradient))

    def _completed(self, record: StepRecord) -> None:
        self._steps, record.work = record.step, float(record.work)
        if self._monitor:
            self._monitor.on_step(record)
        for line in record.notes + record.alerts:
            say(line)


class _AllReduceTimer(ExitStack):
    """Times the end of `backward()`, where DDP waits for its all-reduce, as `wait`.

    Autograd runs queued callbacks in order after the graph. The first gradient queues `_wait` ahead of DDP's
    callback, and `_wait` queues `close` behind it.
    """

    _graph_task_id = -1

    def on_gradient(self, _: Tensor) -> None:
        if self._graph_task_id != (current := torch._C._current_graph_task_id()):
            self._graph_task_id = current
            torch.autograd.Variable._execution_engine.queue_callback(self._wait)

    def _wait(self) -> None:
        self.enter_context(scope("wait"))
        torch.autograd.Variable._execution_engine.queue_callback(self.close)

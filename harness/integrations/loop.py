"""The diagnostics for a training loop of your own. It needs no config, run folder or W&B."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from harness.config.check import check
from harness.diag.config import MultiStepConfig, SingleStepConfig, WatchdogConfig
from harness.diag.deps.recorder import DepGen
from harness.diag.diagnostic import DiagnosticContext
from harness.diag.failure_locator import FailureLocator
from harness.diag.scopes.recorder import ScopeStats
from harness.diag.watch import StragglerWatch
from harness.diag.watchdog.monitor import Watchdog
from harness.distributed.channel import Channel
from harness.engine.observer import Observer
from harness.errors import UserError
from harness.report.page.deps import publish_graph
from harness.report.page.scopes import publish_scopes

__all__ = ["LoopDiagnostics"]


class LoopDiagnostics(StragglerWatch):
    """A `StragglerWatch` with the watchdog, and with dep-gen and scope-stats at the steps that are named.

    `timeout` and `patience` are the watchdog's, and `timeout=None` turns it off.
    """

    def __init__(
        self,
        folder: str | Path,
        model: nn.Module | None = None,
        *,
        timeout: float | None = 300,
        patience: float = 1800,
        dep_gen_step: int | None = None,
        scope_stats_steps: Sequence[int] = (),
        **settings: Any,
    ) -> None:
        super().__init__(folder, model, **settings)
        limits = {"enabled": True, "timeout": timeout, "patience": patience}
        self._limits = None if timeout is None else check(WatchdogConfig, limits)
        step = {"enabled": True, "step": dep_gen_step}
        self._dep_gen_steps = [] if dep_gen_step is None else [check(SingleStepConfig, step).step]
        self._scope_steps = check(MultiStepConfig, {"enabled": True, "steps": list(scope_stats_steps)}).steps
        self.watchdog: Watchdog | None = None
        self.is_training: Callable[[], bool] = lambda: True  # for a loop that may end without leaving this context

    def _observers(self, context: DiagnosticContext, stack: ExitStack) -> Iterator[Observer]:
        world, model = context.world, self.model
        context.traced.update(self._dep_gen_steps, self._scope_steps)
        if context.traced and model is None:
            raise UserError("dep-gen and scope-stats name the modules of a model. Give LoopDiagnostics one.")
        if self._limits:
            if world.size > 1:
                prefix = f"lockstep/{world.broadcast(secrets.token_hex(4))}"
                world.channel = Channel(dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store()))
            context.diag.path.mkdir(parents=True, exist_ok=True)
            self.watchdog = Watchdog(self._limits, world, context.diag, context.diag.path)
            self.watchdog.step, self.watchdog.is_training = context.done, self.is_training
            stack.enter_context(self.watchdog)
        yield from super()._observers(context, stack)
        if model is not None and self._scope_steps:
            yield (locator := FailureLocator(context, model))
            locator.explain_out_of_memory = lambda _: "Lower the batch size."
            yield ScopeStats(context, self._scope_steps, model, locator, publish_scopes)
        if model is not None and self._dep_gen_steps:
            yield DepGen(context, self._dep_gen_steps[0], model, publish_graph)

    def _first_outputs(self) -> dict[str, int]:
        firsts = {"dep-gen": self._dep_gen_steps, "scope-stats": self._scope_steps}
        return super()._first_outputs() | {name: min(steps) for name, steps in firsts.items() if steps}

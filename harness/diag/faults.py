"""Fault injection (`diag.fault`), for testing the straggler detector, the watchdog and recovery."""

import gc
import os
import signal
import time
from contextlib import ExitStack
from typing import Any, Self

from harness.data.plan import PlannedStep, deal_unevenly
from harness.diag.config import FaultConfig
from harness.engine.loss import Output
from harness.engine.observer import Observer
from harness.engine.trainer import Trainer
from harness.io.run_folder import DiagDir
from harness.trace import Listener, listening

_ONE_TIME_KINDS = ("hang", "crash", "kill", "nan")


class InjectedError(RuntimeError):
    pass


class FaultInjector(Observer, Listener):
    """Enter after StepClock, so that each injected delay is counted in the phase where it occurs."""

    def __init__(self, config: FaultConfig, trainer: Trainer, folder: DiagDir) -> None:
        self._config, self._trainer = config, trainer
        self._marker = folder.drill_marker(config.kind)
        self._due = False  # in the running step
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        config, trainer = self._config, self._trainer
        if config.kind == "work":  # every rank must compute the same assignment of examples
            trainer.training.loader.redeal = self._assign_extra_work
            self._cleanup.callback(setattr, trainer.training.loader, "redeal", None)
        elif config.kind and config.rank == trainer.world.rank and not self._marker.exists():
            self._cleanup.enter_context(listening(self))
            if config.kind == "nan":
                self._cleanup.enter_context(trainer.loss.register_forward_hook(self._make_loss_nan))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._cleanup.close()

    def enter(self, name: str) -> None:
        if name == "step":
            self._due = self._applies_at(self._trainer.done + 1)
        elif self._due and name == ("data" if self._config.kind == "data" else "forward"):
            self._due = self._config.kind == "nan"  # the other faults are injected once per step
            self._inject()

    def exit(self, name: str) -> None:
        self._due &= name != "step"

    def _applies_at(self, step: int) -> bool:
        config = self._config
        if config.kind not in _ONE_TIME_KINDS:
            return step >= config.step
        return config.step <= step < config.step + (config.amount if config.kind == "nan" else 1)

    def _inject(self) -> None:
        if self._config.kind in _ONE_TIME_KINDS:
            self._marker.parent.mkdir(exist_ok=True)
            self._marker.touch()
        match self._config.kind:
            case "device" | "data":
                time.sleep(self._config.amount)
            case "gc":
                _collect_slowly(self._config.amount)
            case "hang":
                while True:
                    time.sleep(1)
            case "crash":
                raise InjectedError("crash injected by diag.fault.kind=crash")
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)

    def _make_loss_nan(self, _loss: Any, _inputs: Any, output: Output) -> Output:
        if not self._due:
            return output
        name, term = next(iter(output.terms.items()))
        return output._replace(terms={**output.terms, name: term * float("nan")})

    def _assign_extra_work(self, step: PlannedStep, assignment: list[list[int]]) -> list[list[int]]:
        if not self._applies_at(step.number):
            return assignment
        ranks, size = len(assignment), min(self._config.amount, len(assignment))
        shares = [size if rank == self._config.rank else (ranks - size) / (ranks - 1) for rank in range(ranks)]
        return deal_unevenly(step.positions, self._trainer.training.plan.lengths, shares)


def _collect_slowly(seconds: float) -> None:
    def delay(gc_phase: str, _: dict[str, int]) -> None:
        if gc_phase == "start":
            time.sleep(seconds)

    gc.callbacks.append(delay)
    gc.collect(0)
    gc.callbacks.remove(delay)

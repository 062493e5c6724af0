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

_ONCE = ("hang", "crash", "kill", "nan")


class InjectedError(RuntimeError):
    pass


class FaultInjector(Observer, Listener):
    """Enter it after the step clock, which then counts each delay towards the phase that it strikes in."""

    def __init__(self, config: FaultConfig, trainer: Trainer, folder: DiagDir) -> None:
        self._config, self._trainer = config, trainer
        self._marker = folder.drill_marker(config.kind)
        self._due = False  # in the running step
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        config, trainer = self._config, self._trainer
        if config.kind == "work":  # every rank must deal alike
            trainer.training.loader.redeal = self._overload
            self._undo.callback(setattr, trainer.training.loader, "redeal", None)
        elif config.kind and config.rank == trainer.world.rank and not self._marker.exists():
            self._undo.enter_context(listening(self))
            if config.kind == "nan":
                self._undo.enter_context(trainer.loss.register_forward_hook(self._poison))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._undo.close()

    def enter(self, name: str) -> None:
        if name == "step":
            self._due = self._covers(self._trainer.done + 1)
        elif self._due and name == ("data" if self._config.kind == "data" else "forward"):
            self._due = self._config.kind == "nan"  # the others strike once a step
            self._strike()

    def exit(self, name: str) -> None:
        self._due &= name != "step"

    def _covers(self, step: int) -> bool:
        config = self._config
        if config.kind not in _ONCE:
            return step >= config.step
        return config.step <= step < config.step + (config.amount if config.kind == "nan" else 1)

    def _strike(self) -> None:
        if self._config.kind in _ONCE:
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
                raise InjectedError("diag.fault.kind=crash struck here")
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)

    def _poison(self, _loss: Any, _inputs: Any, output: Output) -> Output:
        if not self._due:
            return output
        name, term = next(iter(output.terms.items()))
        return output._replace(terms={**output.terms, name: term * float("nan")})

    def _overload(self, step: PlannedStep, hands: list[list[int]]) -> list[list[int]]:
        if not self._covers(step.number):
            return hands
        ranks, size = len(hands), min(self._config.amount, len(hands))
        shares = [size if rank == self._config.rank else (ranks - size) / (ranks - 1) for rank in range(ranks)]
        return deal_unevenly(step.positions, self._trainer.training.plan.lengths, shares)


def _collect_slowly(seconds: float) -> None:
    def linger(moment: str, _: dict[str, int]) -> None:
        if moment == "start":
            time.sleep(seconds)

    gc.callbacks.append(linger)
    gc.collect(0)
    gc.callbacks.remove(linger)

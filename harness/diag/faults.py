"""Fault injection (`diag.fault`), for testing the straggler detector, the watchdog and recovery."""

import gc
import logging
import os
import signal
import statistics
import time
from collections import deque
from contextlib import ExitStack
from typing import Any, Self

import torch

from harness.data.plan import PlannedStep
from harness.diag.clock import COMPUTE, PHASES
from harness.diag.config import IS_A_DRILL, FaultConfig
from harness.engine.loss import Output
from harness.engine.observer import Observer, StepRecord
from harness.engine.trainer import Trainer
from harness.io.run_folder import DiagDir
from harness.trace import Listener, listening, scope

log = logging.getLogger(__name__)


class InjectedError(RuntimeError):
    pass


class FaultInjector(Observer):
    """Enter after StepClock, so that each injected delay is counted in the phase where it occurs."""

    def __init__(self, config: FaultConfig, trainer: Trainer, folder: DiagDir) -> None:
        self._config, self._trainer, self._folder = config, trainer, folder
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        config, trainer, ranks = self._config, self._trainer, self._trainer.world.size
        if config.kind == "work":  # every rank must compute the same assignment of examples
            size, schedule = min(config.amount, ranks), trainer.training.loader.shares
            shares = [size if rank == config.rank else (ranks - size) / (ranks - 1) for rank in range(ranks)]
            schedule.set(config.step, shares)
            self._cleanup.callback(schedule.set, config.step, None)
        elif config.affects(trainer.world.rank) and not self._folder.drill_marker(config.kind).exists():
            kind = {"slow": _SlowCompute, "link": _SlowLink, "data": _LateData}.get(str(config.kind), _ForwardFault)
            drill = kind(config, trainer, self._folder, self._cleanup)
            self._cleanup.enter_context(listening(drill, first=config.kind == "slow"))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._cleanup.close()

    def on_step(self, record: StepRecord) -> None:
        is_skipped = self._trainer.counters.skipped_in_a_row > 0
        if self._config.kind == "nan" and self._config.applies_at(record.step) and is_skipped and record.alerts:
            title, _, detail = record.alerts[0].partition("\n")  # the trainer's own alert comes first
            record.alerts[0] = f"{title} {IS_A_DRILL}\n{detail}"


class _Drill(Listener):
    def __init__(self, config: FaultConfig, trainer: Trainer, folder: DiagDir, cleanup: ExitStack) -> None:
        self.config, self.trainer, self.folder = config, trainer, folder
        self.is_due = False  # in the running step, and after it until the next
        self.open: list[str] = []
        self.install(cleanup)

    def install(self, cleanup: ExitStack) -> None:
        """Set up state and hooks."""

    def enter(self, name: str) -> None:
        if name == "step":
            self.is_due = self.config.applies_at(self.trainer.done + 1)
        self.open.append(name)

    def exit(self, name: str) -> None:
        self.open.pop()


class _ForwardFault(_Drill):
    """Injects the fault once, in the step's first forward pass."""

    def install(self, cleanup: ExitStack) -> None:
        self._injected_at = 0  # the last such step
        if self.config.kind == "nan":
            cleanup.enter_context(self.trainer.loss.register_forward_hook(self._make_loss_nan))

    def enter(self, name: str) -> None:
        super().enter(name)
        if self.is_due and self.open == ["step", "forward"] and self._injected_at <= self.trainer.done:
            self._injected_at = self.trainer.done + 1
            self._inject()

    def _inject(self) -> None:
        config = self.config
        if config.happens_once:
            (marker := self.folder.drill_marker(config.kind)).parent.mkdir(exist_ok=True)
            marker.touch()
        if config.kind in ("hang", "kill"):
            log.warning("%s: %s.", IS_A_DRILL.rstrip("."), config.description)
        match config.kind:
            case "device":
                time.sleep(config.amount)
            case "gc":
                _collect_slowly(config.amount)
            case "hang":
                while True:
                    time.sleep(1)
            case "crash":
                raise InjectedError(f"crash injected by diag.fault.kind=crash. {IS_A_DRILL}")
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)

    def _make_loss_nan(self, _loss: Any, _inputs: Any, output: Output) -> Output:
        if not (self.is_due and "step" in self.open):
            return output
        name, term = next(iter(output.terms.items()))
        return output._replace(terms={**output.terms, name: term * float("nan")})


class _LateData(_Drill):
    """With an equal share, each step's data is late by the drill's size, as if the loader took a step and that long.

    Once the rank is dealt less, the loader's thread really takes that time, in proportion to the share.
    """

    def install(self, cleanup: ExitStack) -> None:
        self._loader = self.trainer.training.loader
        self._steps: deque[float] = deque([0.0], maxlen=15)  # seconds, without the delay
        self._fetched: float | None = None
        self._loader.on_load = self._load_slowly
        cleanup.callback(setattr, self._loader, "on_load", None)

    def enter(self, name: str) -> None:
        super().enter(name)
        if self.is_due and self.open == ["step", "data"] and not self._loader.shares.at(self.trainer.done + 1):
            time.sleep(self.config.amount)
            self._fetched = time.perf_counter()

    def exit(self, name: str) -> None:
        super().exit(name)
        if name == "step" and self._fetched is not None:
            self._steps.append(time.perf_counter() - self._fetched)
            self._fetched = None

    def _load_slowly(self, step: PlannedStep) -> None:
        if self.config.applies_at(step.number) and (shares := self._loader.shares.at(step.number)):
            share = shares[self._loader.dp_rank] / statistics.mean(shares)
            time.sleep(share * (statistics.median(self._steps) + self.config.amount))


class _SlowLink(_Drill):
    """Whatever the rank sends leaves late, in the probe of its links too."""

    def enter(self, name: str) -> None:
        super().enter(name)
        if self.is_due and name == "wait" and self.open.count("wait") == 1:
            time.sleep(self.config.amount)


class _SlowCompute(_Drill):
    """Sleeps after each stretch of computing. It is the first listener, so it sleeps before a collective starts."""

    def install(self, cleanup: ExitStack) -> None:
        self._since = time.perf_counter()
        self._owed = 0.0  # seconds; negative after a sleep that overran
        self._is_sleeping = False

    def enter(self, name: str) -> None:
        if name in PHASES:
            self._sleep_for_compute()
        super().enter(name)

    def exit(self, name: str) -> None:
        if name in PHASES:
            self._sleep_for_compute()
        super().exit(name)

    def _sleep_for_compute(self) -> None:
        if self._is_sleeping or not (self.is_due and "step" in self.open):
            return
        if (device := self.trainer.world.device).type != "cpu":
            torch.accelerator.current_stream(device).synchronize()
        phase, began = next((name for name in reversed(self.open) if name in PHASES), None), time.perf_counter()
        if phase in COMPUTE:
            self._owed += (self.config.amount - 1) * (began - self._since)
            self._is_sleeping = True
            with scope(phase):  # which the other listeners may have left already
                time.sleep(max(self._owed, 0))
            self._is_sleeping = False
            self._owed -= time.perf_counter() - began
        self._since = time.perf_counter()


def _collect_slowly(seconds: float) -> None:
    def delay(gc_phase: str, _: dict[str, int]) -> None:
        if gc_phase == "start":
            time.sleep(seconds)

    gc.callbacks.append(delay)
    gc.collect(0)
    gc.callbacks.remove(delay)

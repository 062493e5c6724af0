"""Splits each step's time into disjoint phases, so that computing is never confused with waiting."""

import gc
import itertools
import time
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from harness.engine.observer import Observer
from harness.trace import Listener, listening

COMPUTE = ("prepare", "forward", "backward", "optimizer")
PHASES = ("data", *COMPUTE, "wait", "gc", "other")


class _Mark(NamedTuple):
    phase: str  # the one that starts here
    host_ns: int
    event: Any  # on an accelerator, the same instant in the device's stream


@dataclass
class StepTiming:
    marks: list[_Mark] = field(default_factory=list)
    pauses: Counter[str] = field(default_factory=Counter)  # garbage collection, by the phase it interrupted

    @property
    def ready(self) -> bool:
        """Whether `durations` can be read without waiting for the device."""
        return self.marks[-1].event is None or self.marks[-1].event.query()

    @cached_property
    def durations(self) -> dict[str, int]:
        """Nanoseconds in each of `PHASES`. They add up to the step."""
        if self.marks[-1].event is not None:
            self.marks[-1].event.synchronize()
        spent = dict.fromkeys(PHASES, 0)
        for start, end in itertools.pairwise(self.marks):
            on_host = start.event is None
            spent[start.phase] += end.host_ns - start.host_ns if on_host else _elapsed_ns(start.event, end.event)
        for phase, pause in self.pauses.items():
            stolen = min(pause, spent[phase])
            spent[phase] -= stolen
            spent["gc"] += stolen
        return spent

    def start_ns(self, phase: str) -> int:
        """When the host first entered `phase`; the step's start if it never did."""
        return next((mark.host_ns for mark in self.marks if mark.phase == phase), self.marks[0].host_ns)


class StepClock(Listener, Observer):
    """A scope that is not one of `PHASES` counts towards the phase around it."""

    def __init__(self, device: torch.device) -> None:
        self.last = StepTiming()  # of the step that is running, or that has just ended
        self._device = device
        self._open: list[str] = []
        self._collection_started = 0

    def __enter__(self) -> "StepClock":
        gc.callbacks.append(self._on_collection)
        self._listening = listening(self)
        self._listening.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._listening.__exit__(None, None, None)
        gc.callbacks.remove(self._on_collection)

    def enter(self, name: str) -> None:
        if self._open:
            self._open.append(name if name in PHASES else self._open[-1])
        elif name == "step":
            self.last = StepTiming()
            self._open.append("other")
        else:
            return
        self._mark(self._open[-1])

    def exit(self, name: str) -> None:
        if self._open:
            self._open.pop()
            self._mark(self._open[-1] if self._open else "end")

    def _mark(self, phase: str) -> None:
        if self.last.marks and self.last.marks[-1].phase == phase:
            return
        event = None
        if self._device.type != "cpu":
            event = torch.get_device_module(self._device).Event(enable_timing=True)
            event.record()
        self.last.marks.append(_Mark(phase, time.perf_counter_ns(), event))

    def _on_collection(self, moment: str, _: dict[str, int]) -> None:
        if moment == "start":
            self._collection_started = time.perf_counter_ns()
        elif self._open and self._open[-1] != "wait":  # another thread's collection delays no waiting rank
            self.last.pauses[self._open[-1]] += time.perf_counter_ns() - self._collection_started


def _elapsed_ns(start: Any, end: Any) -> int:
    return round(start.elapsed_time(end) * 1e6)

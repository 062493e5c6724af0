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

_Place = tuple[str, tuple[str, ...]]  # the phase, and the open scopes that are not phases
_OUTSIDE: _Place = ("end", ())


class _Mark(NamedTuple):
    place: _Place  # the one that starts here
    host_ns: int
    event: Any  # on an accelerator, the same instant in the device's stream


@dataclass
class StepTiming:
    marks: list[_Mark] = field(default_factory=list)
    pauses: Counter[_Place] = field(default_factory=Counter)  # garbage collection, by what it interrupted

    @property
    def ready(self) -> bool:
        """Whether `durations` can be read without waiting for the device."""
        return self.marks[-1].event is None or self.marks[-1].event.query()

    @cached_property
    def durations(self) -> dict[str, int]:
        """Nanoseconds in each of `PHASES`. They add up to the step."""
        spent = dict.fromkeys(PHASES, 0)
        for (phase, _), ns in self._by_place.items():
            spent[phase] += ns
        return spent

    @property
    def sections(self) -> dict[str, int]:
        """Nanoseconds in each phase and other scope that ran, less waiting and garbage collection."""
        spent: dict[str, int] = {}
        for (phase, scopes), ns in self._by_place.items():
            if phase not in ("wait", "gc"):
                for name in scopes if phase == "other" else (phase, *scopes):
                    spent[name] = spent.get(name, 0) + ns
        return spent

    def start_ns(self, phase: str) -> int:
        """When the host first entered `phase`; the step's start if it never did."""
        return next((mark.host_ns for mark in self.marks if mark.place[0] == phase), self.marks[0].host_ns)

    @cached_property
    def _by_place(self) -> dict[_Place, int]:
        if self.marks[-1].event is not None:
            self.marks[-1].event.synchronize()
        spent: dict[_Place, int] = {("gc", ()): 0}
        for start, end in itertools.pairwise(self.marks):
            ns = end.host_ns - start.host_ns if start.event is None else _elapsed_ns(start.event, end.event)
            spent[start.place] = spent.get(start.place, 0) + ns
        for place, pause in self.pauses.items():
            stolen = min(pause, spent[place])
            spent[place] -= stolen
            spent["gc", ()] += stolen
        return spent


class StepClock(Listener, Observer):
    """A scope that is not one of `PHASES` counts towards the phase around it, and with `sections` by itself too."""

    def __init__(self, device: torch.device, *, sections: bool = False) -> None:
        self.last = StepTiming()  # of the step that is running, or that has just ended
        self._event = None if device.type == "cpu" else torch.get_device_module(device).Event
        self._sections = sections
        self._open: list[_Place] = []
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
            phase, scopes = self._open[-1]
            if name in PHASES:
                phase = name
            elif self._sections and name not in scopes:
                scopes = (*scopes, name)
        elif name == "step":
            self.last = StepTiming()
            phase, scopes = "other", ()
        else:
            return
        self._mark((phase, scopes))
        self._open.append((phase, scopes))

    def exit(self, name: str) -> None:
        if self._open:
            self._open.pop()
            self._mark(self._open[-1] if self._open else _OUTSIDE)

    def _mark(self, place: _Place) -> None:
        marks = self.last.marks
        if marks and marks[-1].place == place:
            return
        event = None
        if self._event is not None:
            event = self._event(enable_timing=True)
            event.record()
        marks.append(_Mark(place, time.perf_counter_ns(), event))

    def _on_collection(self, moment: str, _: dict[str, int]) -> None:
        if moment == "start":
            self._collection_started = time.perf_counter_ns()
        elif self._open and self._open[-1][0] != "wait":  # another thread's collection delays no waiting rank
            self.last.pauses[self._open[-1]] += time.perf_counter_ns() - self._collection_started


def _elapsed_ns(start: Any, end: Any) -> int:
    return round(start.elapsed_time(end) * 1e6)

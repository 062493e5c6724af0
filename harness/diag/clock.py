"""Splits each step's time into disjoint phases, so that compute time is measured apart from waiting."""

import gc
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from harness.engine.observer import Observer
from harness.trace import Listener, listening

COMPUTE = ("prepare", "forward", "backward", "optimizer")
PHASES = ("data", *COMPUTE, "wait", "gc", "other")

_Location = tuple[str, tuple[str, ...]]  # the phase, and the open scopes that are not phases
_OUTSIDE: _Location = ("end", ())


class _Mark(NamedTuple):
    location: _Location  # entered at this mark
    host_ns: int
    event: Any  # on an accelerator, the same instant in the device's stream


@dataclass
class StepTiming:
    marks: list[_Mark] = field(default_factory=list)
    gc_pauses: Counter[_Location] = field(default_factory=Counter)  # ns, by the location interrupted

    @property
    def ready(self) -> bool:
        """Whether `durations` can be read without waiting for the device."""
        return self.marks[-1].event is None or self.marks[-1].event.query()

    @cached_property
    def durations(self) -> dict[str, int]:
        """Nanoseconds in each of `PHASES`. They add up to the step."""
        spent = dict.fromkeys(PHASES, 0)
        for (phase, _), ns in self._by_location.items():
            spent[phase] += ns
        return spent

    @property
    def sections(self) -> dict[str, int]:
        """Nanoseconds in each phase and user scope that ran, excluding waiting and garbage collection."""
        spent: dict[str, int] = {}
        for (phase, scopes), ns in self._by_location.items():
            if phase not in ("wait", "gc"):
                for name in scopes if phase == "other" else (phase, *scopes):
                    spent[name] = spent.get(name, 0) + ns
        return spent

    @property
    def starts(self) -> dict[str, int]:
        """When the host first entered each phase; the step's start if it never did."""
        entered = {mark.location[0]: mark.host_ns for mark in reversed(self.marks)}
        return dict.fromkeys(PHASES, self.marks[0].host_ns) | entered

    def spans(self) -> Iterator[tuple[_Location, int]]:
        """The step from start to end, in nanoseconds."""
        if self.marks[-1].event is not None:
            self.marks[-1].event.synchronize()
        for start, end in itertools.pairwise(self.marks):
            ns = end.host_ns - start.host_ns if start.event is None else start.event.elapsed_time(end.event) * 1e6
            yield start.location, round(ns)

    @cached_property
    def _by_location(self) -> dict[_Location, int]:
        spent: defaultdict[_Location, int] = defaultdict(int, {("gc", ()): 0})
        for location, ns in self.spans():
            spent[location] += ns
        for location, pause in self.gc_pauses.items():
            paused = min(pause, spent[location])
            spent[location] -= paused
            spent["gc", ()] += paused
        return spent


class StepClock(Listener, Observer):
    """Times each step. Other scopes count towards the enclosing phase; with `sections` they are timed singly too."""

    def __init__(self, device: torch.device, *, sections: bool = False) -> None:
        self.last = StepTiming()  # of the step that is running, or that has just ended
        self._event_class = None if device.type == "cpu" else torch.get_device_module(device).Event
        self._sections = sections
        self._open: list[_Location] = []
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
            elif name == "checkpoint":  # waiting for a save's copy is no computing
                phase = "other"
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

    def _mark(self, location: _Location) -> None:
        marks = self.last.marks
        if marks and marks[-1].location == location:
            return
        event = None
        if self._event_class is not None:
            event = self._event_class(enable_timing=True)
            event.record()
        marks.append(_Mark(location, time.perf_counter_ns(), event))

    def _on_collection(self, gc_phase: str, _: dict[str, int]) -> None:
        if gc_phase == "start":
            self._collection_started = time.perf_counter_ns()
        elif self._open and self._open[-1][0] != "wait":  # a collection in another thread does not delay a wait
            self.last.gc_pauses[self._open[-1]] += time.perf_counter_ns() - self._collection_started

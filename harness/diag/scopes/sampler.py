"""A `begin` and an `end` record for each scope and module of one step."""

import json
import time
from typing import Any, TextIO

from harness.diag.operators import Call, Recorder
from harness.diag.postmortem import Postmortem
from harness.diag.scopes.meters import Meter
from harness.diag.whereabouts import Frame, Place, Whereabouts


class Sampler(Recorder):
    def __init__(self, step: int, meter: Meter, whereabouts: Whereabouts, postmortem: Postmortem, file: TextIO) -> None:
        self._step, self._meter, self._whereabouts = step, meter, whereabouts
        self._postmortem, self._file = postmortem, file
        self._open: Place = ()
        self._peaks: list[int] = []  # of the open scopes
        self._operators = 0
        self._origin_ns = time.perf_counter_ns()

    def before(self) -> None:
        self.move(self._whereabouts.now())  # a backward pass changes module without telling anyone

    def after(self, call: Call) -> None:
        began = time.perf_counter_ns()
        self._meter.count(call)
        self._operators += 1
        self._leave_out_time_since(began)

    def failing(self, error: Exception) -> None:
        self._postmortem.pinpoint(error, [frame.name for frame in self._open])

    def move(self, place: Place) -> None:
        if place == self._open:
            return
        began = time.perf_counter_ns()
        allocated, live, peak = self._meter.read()
        self._peaks = [max(each, peak) for each in self._peaks]  # reading resets the meter's one peak
        counters = {"t_ns": began - self._origin_ns, "ops": self._operators, "allocated": allocated, "live": live}
        counters["high"] = peak  # since the previous move
        while self._open != place[: len(self._open)]:
            self._open, frame = self._open[:-1], self._open[-1]
            self._write("end", frame, **counters, peak=self._peaks.pop(), found=self._meter.found)
        for frame in place[len(self._open) :]:
            self._write("begin", frame, **counters, site=frame.site, kind="module" if frame.is_module else "scope")
            self._open = (*self._open, frame)
            self._peaks.append(live)
        self._leave_out_time_since(began)

    def _leave_out_time_since(self, began_ns: int) -> None:
        self._origin_ns += time.perf_counter_ns() - began_ns

    def _write(self, phase: str, frame: Frame, **facts: Any) -> None:
        record = {"phase": phase, "step": self._step, "depth": len(self._open), "name": frame.name, **facts}
        self._file.write(json.dumps(record) + "\n")

"""Profiles the next steps on a slow rank and on a healthy peer, and names what differs most."""

from collections import defaultdict
from typing import Any

from harness.diag.action_log import log_action
from harness.diag.clock import StepClock
from harness.diag.diagnostic import Diagnostic, DiagnosticContext
from harness.diag.profiler import Profiler
from harness.diag.stragglers.monitor import StragglerMonitor
from harness.engine.observer import StepRecord

Times = dict[str, dict[str, float]]  # of `scopes` and of `operators`: milliseconds per step, by name

_STEPS = 2
_SHOWN = 10
_COLLECTIVES = ("c10d::", "gloo:", "nccl", "hccl", "record_param_comms")  # they last longest on the rank that waits


class PeerTrace(Diagnostic):
    """It must follow the profiler among the observers."""

    name = "The trace of a slow rank"

    def __init__(
        self,
        context: DiagnosticContext,
        profiler: Profiler,
        clock: StepClock | None,
        last_step: int,
        monitor: StragglerMonitor | None,
    ) -> None:
        super().__init__(context)
        self._profiler, self._clock, self._last_step, self._monitor = profiler, clock, last_step, monitor
        self._steps, self._details = range(0), dict[str, Any]()
        self._times: Times = {}

    def choose_ranks(self, rank: int | None = None) -> list[int]:
        """On rank 0: `rank`, or else the slowest, and the median one of the rest."""
        rows = self._monitor.latest["ranks"] if self._monitor and self._monitor.latest else []
        by_time = [row["rank"] for row in sorted(rows, key=lambda row: row["compute_ms"] + row["data_ms"])]
        by_time = by_time or list(range(self.context.world.size))
        rank = by_time[-1] if rank is None else rank
        peers = [each for each in by_time if each != rank]
        return [rank, *peers[(len(peers) - 1) // 2 :][:1]]

    def begin(self, record: StepRecord, details: dict[str, Any]) -> None:
        """Every rank must call it, with the same `ranks` in `details`, which go into the action's line."""
        if record.step < self._steps.stop - 1 or record.step == self._last_step:
            why = "no step is left" if record.step == self._last_step else "one is under way"
            record.notes.append(f"Step {record.step}: no trace is started, since {why}.")
            return
        self._steps, self._details = range(record.step + 1, min(record.step + _STEPS, self._last_step) + 1), details
        self._times = {kind: defaultdict(float) for kind in ("scopes", "operators")}
        self.context.traced.update(self._steps)
        if self.context.world.rank in details["ranks"]:
            self._profiler.add_steps(self._steps)

    def on_step(self, record: StepRecord) -> None:
        super().on_step(record)
        if record.requests.trace:
            self.begin(record, {"by": "request", "ranks": self.context.world.broadcast(self.choose_ranks())})

    def observe(self, record: StepRecord) -> None:
        if record.step not in self._steps or self.context.world.rank not in self._details["ranks"]:
            return
        for row in self._profiler.operators:
            if not row["operator"].startswith(_COLLECTIVES):
                spent = row["self_device_ms"] or row["self_host_ms"]
                self._times["operators"][row["operator"]] += spent / len(self._steps)
        if timing := self._clock and self._clock.last:
            for name, ns in {**timing.sections, "gc": timing.durations["gc"]}.items():
                self._times["scopes"][name] += ns / 1e6 / len(self._steps)

    def exchanges_after(self, step: int) -> bool:
        return step in self._steps[-1:]

    def contribute(self) -> Times:
        return self._times

    def receive(self, record: StepRecord, parts: list[Any]) -> None:
        if not self.context.world.is_main:
            return
        diag, ranks = self.context.diag, self._details["ranks"]
        slow, *peer = (parts[rank] or {} for rank in ranks)
        found = {
            kind: _largest_excess(slow.get(kind, {}), peer[0].get(kind, {}) if peer else {}) for kind in self._times
        }
        message = log_action(diag, record.step, "trace", **self._details, steps=list(self._steps), **found)
        record.notes.append(f"{message} Open {diag.rank(ranks[0]).profile(record.step)} in Perfetto.")
        record.tables["stragglers/trace"] = [{"kind": kind, **row} for kind, rows in found.items() for row in rows]


def _largest_excess(own: dict[str, float], peer: dict[str, float]) -> list[dict[str, Any]]:
    excess = {name: round(ms - peer.get(name, 0), 3) for name, ms in own.items()}
    return [
        {"name": name, "excess_ms": excess[name], "ms": round(own[name], 3), "peer_ms": round(peer.get(name, 0), 3)}
        for name in sorted(excess, key=excess.__getitem__, reverse=True)[:_SHOWN]
        if excess[name] >= 0.05
    ]

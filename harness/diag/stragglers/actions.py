"""`diag.straggler.action`: what the ranks do about a confirmed straggler. Rank 0 decides, and all of them act."""

from collections.abc import Callable, Sequence
from typing import Any

from harness.diag.action_log import log_action, read_actions
from harness.diag.diagnostic import Diagnostic, DiagnosticContext
from harness.diag.stragglers.monitor import StragglerMonitor
from harness.diag.stragglers.peer_trace import PeerTrace
from harness.diag.stragglers.rebalance import Rebalancer
from harness.engine.observer import StepRecord
from harness.engine.trainer import Trainer
from harness.io.files import read_lines, write_atomic
from harness.io.run_folder import DiagDir

Decision = dict[str, Any]

_OF_THE_HOST = ("device", "data", "link")  # `work` and `gc` would follow the job to any host


class _Action(Diagnostic):
    """It must follow the monitor among the observers."""

    name = "The action on stragglers"

    def __init__(self, context: DiagnosticContext, monitor: StragglerMonitor) -> None:
        super().__init__(context)
        self._monitor = monitor

    def decide(self, record: StepRecord, report: dict[str, Any]) -> Decision | None:
        """On rank 0."""
        raise NotImplementedError

    def act(self, record: StepRecord, decision: Decision) -> None:
        """On every rank. It is not guarded, since ranks that acted differently would train on the wrong examples."""
        raise NotImplementedError

    def exchanges_after(self, step: int) -> bool:
        return self._monitor.exchanges_after(step)

    def exchange(self, record: StepRecord) -> None:
        report = self._monitor.latest
        own = self.guarded(self.decide, record, report) if report and report["step"] == record.step else None
        if decision := self.context.world.announce(own):
            self.act(record, decision)

    def log(self, record: StepRecord, action: str, details: Decision) -> None:
        record.notes.append(log_action(self.context.diag, record.step, action, **details))


class Rebalance(_Action):
    def __init__(
        self, context: DiagnosticContext, monitor: StragglerMonitor, threshold: float, trainer: Trainer
    ) -> None:
        super().__init__(context, monitor)
        self._loader, self._last_step = trainer.training.loader, trainer.steps
        # Without prefetching, all ranks wait for the late one's data before they compute, whatever their shares.
        causes = ("device", "data") if self._loader.config.prefetch else ("device",)
        self._rebalancer = Rebalancer(context.world.size, threshold, causes)
        self._stragglers: list[dict[str, Any]] = []  # for which the shares last changed

    def decide(self, record: StepRecord, report: dict[str, Any]) -> Decision | None:
        first = record.step + self._loader.config.prefetch + 1  # no loader has begun it
        if first > self._last_step or not (deal := self._rebalancer.next_deal(report)):
            return None
        self._stragglers = report["stragglers"] or self._stragglers
        decision = {"from_step": first, "shares": deal.shares}
        self.log(
            record, "rebalance", decision | _origin(self._stragglers) | ({"by": "no gain"} if deal.gave_up else {})
        )
        return decision

    def act(self, record: StepRecord, decision: Decision) -> None:
        self._loader.shares.set(decision["from_step"], decision["shares"])
        self._monitor.rebalanced(decision["from_step"], self._loader.shares.at(decision["from_step"]))


class RecordedDeals(Diagnostic):
    """Keeps a run's record of its shares true over a resume, and in a rerun deals as the `repeated` run did."""

    name = "The record of shares"

    def __init__(
        self, context: DiagnosticContext, trainer: Trainer, monitor: StragglerMonitor | None, repeated: DiagDir | None
    ) -> None:
        super().__init__(context)
        world, self._monitor, self._schedule = context.world, monitor, trainer.training.loader.shares
        self._equal = [float(f"{1 / world.size:.4g}")] * world.size
        self._lines = world.broadcast(list(read_actions(repeated, "rebalance")) if repeated and world.is_main else [])
        for line in self._lines:
            line["shares"] = line["shares"] if len(line["shares"]) == world.size else self._equal
            self._schedule.set(line["from_step"], line["shares"])

    def start(self) -> None:
        """A resumed run may be on other hosts, so it starts with equal shares."""
        done = self.context.done
        if self.context.world.is_main and not self._lines and any(read_actions(self.context.diag, "rebalance")):
            log_action(self.context.diag, done, "rebalance", from_step=done + 1, shares=self._equal, by="resume")

    def observe(self, record: StepRecord) -> None:
        if self.context.world.is_main:
            for line in self._decided_at(record.step):
                details = {"from_step": line["from_step"], "shares": line["shares"], "by": "record"}
                record.notes.append(log_action(self.context.diag, record.step, "rebalance", **details))

    def on_step(self, record: StepRecord) -> None:
        super().on_step(record)
        if self._monitor:  # not guarded, since all ranks must time the same steps
            for line in self._decided_at(record.step):
                self._monitor.rebalanced(line["from_step"], self._schedule.at(line["from_step"]))

    def _decided_at(self, step: int) -> list[dict[str, Any]]:
        return [line for line in self._lines if line["step"] == step]


class Trace(_Action):
    def __init__(self, context: DiagnosticContext, monitor: StragglerMonitor, tracer: PeerTrace) -> None:
        super().__init__(context, monitor)
        self._tracer = tracer
        self._traced: set[tuple[int, str]] = set()

    def decide(self, record: StepRecord, report: dict[str, Any]) -> Decision | None:
        """One straggler a window, and each once a launch."""
        for straggler in report["stragglers"]:
            if (key := (straggler["rank"], straggler["cause"])) not in self._traced:
                self._traced.add(key)
                return {**_origin([straggler]), "ranks": self._tracer.choose_ranks(straggler["rank"])}
        return None

    def act(self, record: StepRecord, decision: Decision) -> None:
        self._tracer.begin(record, decision)


class Stop(_Action):
    def __init__(
        self, context: DiagnosticContext, monitor: StragglerMonitor, last_step: int, on_stop: Callable[[], None]
    ) -> None:
        super().__init__(context, monitor)
        self._last_step, self._on_stop = last_step, on_stop

    def decide(self, record: StepRecord, report: dict[str, Any]) -> Decision | None:
        stragglers = [each for each in report["stragglers"] if each["cause"] in _OF_THE_HOST]
        if not stragglers or record.step == self._last_step:
            return None
        hosts = list(dict.fromkeys(each["host"] for each in stragglers))
        excluded = dict.fromkeys([*excluded_hosts(self.context.diag), *hosts])
        write_atomic(self.context.diag.exclude_hosts, "".join(f"{host}\n" for host in excluded))
        decision = {**_origin(stragglers), "ranks": sorted({each["rank"] for each in stragglers}), "hosts": hosts}
        self.log(record, "stop", decision)
        return decision

    def act(self, record: StepRecord, decision: Decision) -> None:
        record.requests = record.requests._replace(stop=True)
        self._on_stop()


def excluded_hosts(diag: DiagDir) -> list[str]:
    return "".join(read_lines(diag.exclude_hosts)).split() if diag.exclude_hosts.exists() else []


def _origin(stragglers: Sequence[dict[str, Any]]) -> Decision:
    is_drill = stragglers and all(each.get("drill") for each in stragglers)
    return {"by": "straggler", **({"drill": True} if is_drill else {})}

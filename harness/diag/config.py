from dataclasses import dataclass

from harness.diag.drills.config import FaultConfig
from harness.diag.stragglers.config import StragglerConfig
from harness.diag.watchdog.config import WatchdogConfig
from harness.schema import Positive, PositiveInt


@dataclass(frozen=True)
class Switch:
    enabled: bool


@dataclass(frozen=True)
class OneStep(Switch):
    step: PositiveInt


@dataclass(frozen=True)
class SomeSteps(Switch):
    steps: list[PositiveInt]


@dataclass(frozen=True)
class CollectorConfig:
    every: PositiveInt | None


@dataclass(frozen=True)
class DiagConfig:
    straggler: StragglerConfig
    gc: CollectorConfig
    dep_gen: OneStep
    scope_stats: SomeSteps
    profiler: SomeSteps
    phases: Switch
    indices: Switch
    watchdog: WatchdogConfig
    fault: FaultConfig
    peak_tflops: Positive | None

    @property
    def traced_steps(self) -> frozenset[int]:
        chosen = [step for tracer in (self.scope_stats, self.profiler) if tracer.enabled for step in tracer.steps]
        return frozenset([*chosen, self.dep_gen.step] if self.dep_gen.enabled else chosen)

"""Config sections under `diag`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval

from harness.config.fields import Count, Positive, PositiveInt, UnitInterval
from harness.errors import UserError

SECTION_LEVEL = 2
_DEFAULT_SIZES = {"device": 0.1, "data": 0.1, "gc": 0.1, "work": 1.5, "nan": 1.0}


@dataclass(frozen=True)
class ScoreThresholds:
    """A score below its threshold is flagged."""

    device_relative: UnitInterval = 0.75
    device_individual: UnitInterval = 0.75
    section_relative: UnitInterval = 0.75
    section_individual: UnitInterval = 0.75


@dataclass(frozen=True)
class StragglerConfig:
    """These defaults apply to StragglerWatch. A training run reads conf/diag/basic.yaml."""

    enabled: bool = True
    level: Annotated[int, Interval(ge=0, le=SECTION_LEVEL)] = SECTION_LEVEL
    interval: PositiveInt = 50
    warmup: Count = 3
    threshold: Annotated[float, Interval(gt=0, lt=1)] = 0.1
    scores: ScoreThresholds = ScoreThresholds()

    @property
    def active(self) -> bool:
        return self.enabled and self.level > 0

    @property
    def times_sections(self) -> bool:
        return self.enabled and self.level == SECTION_LEVEL


@dataclass(frozen=True)
class WatchdogConfig:
    enabled: bool
    timeout: Positive
    patience: Positive


@dataclass(frozen=True)
class FaultConfig:
    kind: Literal["device", "data", "gc", "work", "hang", "crash", "kill", "nan"] | None
    rank: Count
    step: PositiveInt
    size: Positive | None

    def __post_init__(self) -> None:
        if self.size is not None and self.kind == "nan" and not self.size.is_integer():
            raise UserError(f"diag.fault.size={self.size} counts steps for a nan drill. Give a whole number.")

    @property
    def amount(self) -> float:
        return self.size or _DEFAULT_SIZES[str(self.kind)]

    def check_run(self, ranks: int, steps: int) -> None:
        if self.kind is None:
            return
        if self.rank >= ranks:
            raise UserError(f"diag.fault.rank={self.rank} is not in this run. Name a rank from 0 to {ranks - 1}.")
        if self.step > steps:
            raise UserError(f"diag.fault.step={self.step} is after the run's last step. Name a step up to {steps}.")
        if self.kind == "work" and ranks == 1:
            raise UserError("diag.fault.kind=work takes examples from other ranks. Launch two ranks or more.")


@dataclass(frozen=True)
class ToggleConfig:
    enabled: bool


@dataclass(frozen=True)
class SingleStepConfig(ToggleConfig):
    step: PositiveInt


@dataclass(frozen=True)
class MultiStepConfig(ToggleConfig):
    steps: list[PositiveInt]


@dataclass(frozen=True)
class GcConfig:
    every: PositiveInt | None


@dataclass(frozen=True)
class DiagConfig:
    straggler: StragglerConfig
    gc: GcConfig
    dep_gen: SingleStepConfig
    scope_stats: MultiStepConfig
    profiler: MultiStepConfig
    phases: ToggleConfig
    indices: ToggleConfig
    watchdog: WatchdogConfig
    fault: FaultConfig
    peak_tflops: Positive | None

    @property
    def traced_steps(self) -> frozenset[int]:
        chosen = [step for tracer in (self.scope_stats, self.profiler) if tracer.enabled for step in tracer.steps]
        return frozenset([*chosen, self.dep_gen.step] if self.dep_gen.enabled else chosen)

"""Config sections under `diag`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Interval

from harness.config.fields import Count, Positive, PositiveInt, UnitInterval
from harness.errors import UserError

SECTION_LEVEL = 2
A_STRAGGLER = "a straggler"  # what a run was stopped by
EXIT_STRAGGLER = 4
IS_A_DRILL = "This is a drill."
_DEFAULT_SIZES = {"device": 0.1, "data": 0.1, "gc": 0.1, "link": 0.1, "slow": 2.0, "work": 1.5, "nan": 1.0}
_DRILLS = {
    "device": "computes {size:g} s longer a step",
    "slow": "computes {size:g} times as long",
    "data": "gets its data {size:g} s late",
    "gc": "collects garbage for {size:g} s a step",
    "work": "is dealt {size:g} times its share",
    "link": "sends {size:g} s late in each collective",
    "hang": "hangs",
    "crash": "raises an error",
    "kill": "is killed",
    "nan": "gives a loss of NaN",
}
# By name, a diagnostic's section under `diag`, and its key for the first step at which it has something to show.
_SECTIONS = {
    "The straggler detector": ("straggler", "interval"),
    "dep-gen": ("dep_gen", "step"),
    "scope-stats": ("scope_stats", "steps"),
    "The profiler": ("profiler", "steps"),
    "The phase log": ("phases", ""),  # from the first step
}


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
    action: Literal["alert", "trace", "rebalance", "stop"] = "alert"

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
    kind: Literal["device", "slow", "data", "gc", "work", "link", "hang", "crash", "kill", "nan"] | None
    rank: Count | Literal["all"]
    step: PositiveInt
    size: Positive | None

    def __post_init__(self) -> None:
        if self.rank != "all" and not (type(self.rank) is int and self.rank >= 0):
            raise UserError(f"diag.fault.rank={self.rank} is not valid: it must be a rank's number, or all.")
        if self.size is not None and self.kind == "nan" and not self.size.is_integer():
            raise UserError(f"diag.fault.size={self.size} counts steps for a nan drill. Give a whole number.")
        if self.kind == "slow" and self.amount <= 1:
            raise UserError(f"diag.fault.size={self.size} multiplies the time in a slow drill. Give more than 1.")
        if self.kind == "work" and self.rank == "all":
            raise UserError("diag.fault.kind=work takes examples from other ranks. Name one in diag.fault.rank.")

    @property
    def amount(self) -> float:
        return self.size or _DEFAULT_SIZES.get(str(self.kind), 1.0)

    @property
    def happens_once(self) -> bool:
        return self.kind in ("hang", "crash", "kill", "nan")

    @property
    def description(self) -> str:
        who = "every rank" if self.rank == "all" else f"rank {self.rank}"
        when = f"at step {self.step}" if self.happens_once else f"from step {self.step} on"
        return f"{who} {_DRILLS[str(self.kind)].format(size=self.amount)}, {when}"

    def affects(self, rank: int) -> bool:
        return self.kind is not None and self.rank in ("all", rank)

    def applies_at(self, step: int) -> bool:
        if not self.happens_once:
            return step >= self.step
        return self.step <= step < self.step + (self.amount if self.kind == "nan" else 1)

    def explains(self, rank: int, cause: str, step: int) -> bool:
        """Whether a straggler is of the drill's making."""
        return self.affects(rank) and step >= self.step and cause == ("device" if self.kind == "slow" else self.kind)

    def check_run(self, ranks: int, steps: int) -> None:
        if self.kind is None:
            return
        if self.rank != "all" and self.rank >= ranks:
            raise UserError(f"diag.fault.rank={self.rank} is not in this run. Name a rank from 0 to {ranks - 1}.")
        if self.step > steps:
            raise UserError(f"diag.fault.step={self.step} is after the run's last step. Name a step up to {steps}.")
        if self.kind in ("work", "link") and ranks == 1:
            raise UserError(f"diag.fault.kind={self.kind} involves other ranks. Launch two ranks or more.")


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
    memory: ToggleConfig = ToggleConfig(enabled=False)
    live_page: ToggleConfig = ToggleConfig(enabled=False)

    @property
    def traced_steps(self) -> set[int]:
        chosen = [step for tracer in (self.scope_stats, self.profiler) if tracer.enabled for step in tracer.steps]
        return {*chosen, self.dep_gen.step} if self.dep_gen.enabled else set(chosen)


def enabled_diagnostics(settings: Mapping[str, Any]) -> list[str]:
    """Their names. The keys of `settings` are dotted."""
    return [
        name
        for name, (section, _) in _SECTIONS.items()
        if settings.get(f"diag.{section}.enabled") and settings.get(f"diag.{section}.level") != 0
    ]


def not_reached(settings: Mapping[str, Any], steps: int) -> dict[str, str]:
    """The enabled diagnostics for which a run of `steps` is too short, each with its setting."""
    found = {}
    for name in enabled_diagnostics(settings):
        key = "diag.{}.{}".format(*_SECTIONS[name])
        chosen = settings.get(key, 0)
        if steps < (min(chosen, default=0) if isinstance(chosen, list) else chosen):
            found[name] = f"{key}={chosen}".replace(" ", "")
    return found


def too_short_note(late: Mapping[str, str]) -> str | None:
    """`late` has each diagnostic's name, and when it would first have shown something."""
    parts = [f"{name.replace('The', 'the')} ({when})" for name, when in late.items()]
    return f"The run was too short for {', '.join(parts)}." if parts else None

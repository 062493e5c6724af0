"""The keys that say how a sweep runs. They belong to the launch, so no job records them."""

from dataclasses import dataclass
from typing import Literal

from harness.config.fields import Count, Fraction, PositiveInt

SWEEP_SECTIONS = ("search", "sweep")


@dataclass(frozen=True)
class SearchConfig:
    kind: Literal["grid", "optuna"] = "grid"
    trials: PositiveInt = 20
    seed: Count = 0
    random_trials: Count = 6
    prune: Fraction = 0.5
    concurrency: PositiveInt | None = None


@dataclass(frozen=True)
class SweepConfig:
    ranks_per_job: PositiveInt | None = None
    start_method: Literal["auto", "fork", "spawn"] = "auto"


def is_sweep_key(key: str) -> bool:
    return key.partition(".")[0] in SWEEP_SECTIONS

from dataclasses import dataclass
from typing import Literal

from harness.schema import Count, Positive, PositiveInt


@dataclass(frozen=True)
class TrainConfig:
    steps: PositiveInt
    epochs: PositiveInt | None
    precision: Literal["fp32", "bf16"] | None
    device: Literal["auto", "cpu", "cuda", "npu"]
    compile: bool
    timeout: Positive
    stop_after: PositiveInt | None
    skip_limit: Count


@dataclass(frozen=True)
class EvalConfig:
    every: Count


@dataclass(frozen=True)
class CheckpointConfig:
    every: Count
    minutes: Positive | None
    keep: PositiveInt
    keep_finished: bool


@dataclass(frozen=True)
class ParallelConfig:
    kind: Literal["ddp", "fsdp"]

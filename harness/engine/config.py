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


@dataclass(frozen=True)
class EvalConfig:
    every: Count


@dataclass(frozen=True)
class ParallelConfig:
    kind: Literal["ddp", "fsdp"]

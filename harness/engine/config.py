"""Config sections of the training loop and the optimiser."""

import math
import os
from dataclasses import dataclass, replace
from typing import Literal, Self

from harness.config.fields import Count, Fraction, NonNegative, Positive, PositiveInt, UnitInterval
from harness.errors import UserError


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
    fast_paths: bool | None = None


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
    kind: Literal["ddp", "fsdp", "hsdp"]
    shard_size: PositiveInt | None = None

    def __post_init__(self) -> None:
        if self.shard_size and self.kind != "hsdp":
            raise UserError(f"parallel.shard_size has no effect with parallel={self.kind}. Use parallel=hsdp.")

    def shards(self, ranks: int) -> int:
        """Into how many parts each weight is cut on this many data-parallel ranks."""
        if self.kind != "hsdp" or ranks == 1:
            return ranks if self.kind == "fsdp" else 1
        size = self.shard_size or int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
        if ranks % size:
            sizes = [str(each) for each in range(2, ranks + 1) if ranks % each == 0]
            raise UserError(
                f"{ranks} ranks cannot form groups of {size}. Set parallel.shard_size to {' or '.join(sizes[-4:])}."
            )
        return size


def in_steps(length: float, total: int) -> int:
    """Below 1, a length is a share of the run."""
    return round(length * total if length < 1 else length)


def check_length(key: str, length: float) -> None:
    if length > 1 and not length.is_integer():
        raise UserError(
            f"{key}={length} is neither a share of the run (below 1) nor a whole number of steps. "
            f"Did you mean {key}={round(length)}?"
        )


@dataclass(frozen=True)
class OptimConfig:
    lr: NonNegative
    weight_decay: NonNegative
    betas: list[Fraction]
    eps: Positive
    warmup: NonNegative
    schedule: Literal["cosine", "linear", "constant"]
    final_lr_share: UnitInterval
    clip: Positive | None
    warmup_from_zero: bool = False
    min_lr: NonNegative = 0.0
    final_weight_decay: NonNegative | None = None
    reference_batch_size: PositiveInt | None = None

    def __post_init__(self) -> None:
        if len(self.betas) != 2:
            raise UserError(f"optim.betas={self.betas} must be two numbers, such as 'optim.betas=[0.9,0.999]'.")
        check_length("optim.warmup", self.warmup)
        if self.schedule == "constant" and self.final_lr_share:
            raise UserError("optim.final_lr_share has no effect with optim.schedule=constant. Use cosine or linear.")

    def at_batch_size(self, batch_size: int | None) -> Self:
        """With `lr` as the peak rate for steps of this many examples."""
        if self.reference_batch_size is None:
            return self
        if batch_size is None:
            raise UserError("optim.reference_batch_size needs a fixed step size. Use loader=examples, or set it null.")
        return replace(self, lr=self.lr * math.sqrt(batch_size / self.reference_batch_size), reference_batch_size=None)

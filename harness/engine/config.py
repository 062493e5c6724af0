"""Config sections of the training loop and the optimiser."""

import inspect
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from annotated_types import Interval

from harness.config.fields import Count, Fraction, NonNegative, Positive, PositiveInt, UnitInterval
from harness.config.targets import Plugin, register
from harness.errors import UserError

if TYPE_CHECKING:
    import torch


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
        size = self.shard_size or min(int(os.environ.get("LOCAL_WORLD_SIZE", ranks)), ranks)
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


@register("adamw")
@dataclass(frozen=True)
class OptimConfig:
    lr: NonNegative
    weight_decay: NonNegative
    betas: list[Fraction] | None
    eps: Positive | None
    warmup: NonNegative
    schedule: Literal["cosine", "linear", "constant", "wsd"]
    final_lr_share: UnitInterval
    clip: Positive | None
    _: KW_ONLY
    decay: Positive | None = None
    warmup_from_zero: bool = False
    min_lr: NonNegative = 0.0
    final_weight_decay: NonNegative | None = None
    reference_batch_size: PositiveInt | None = None

    def __post_init__(self) -> None:
        self._check_optimizer()
        check_length("optim.warmup", self.warmup)
        check_length("optim.decay", self._decay)
        if self.schedule == "constant" and self.final_lr_share:
            raise UserError("optim.final_lr_share has no effect with optim.schedule=constant. Use cosine or linear.")

    @property
    def _decay(self) -> float:
        return self.decay or 0.2

    def _check_optimizer(self) -> None:
        if self.betas is not None and len(self.betas) != 2:
            raise UserError(f"optim.betas={self.betas} must be two numbers, such as 'optim.betas=[0.9,0.999]'.")

    def betas_and_eps(self) -> dict[str, Any]:
        """Those that are set."""
        given = {"betas": self.betas, "eps": self.eps}
        return {
            key: tuple(value) if isinstance(value, list) else value for key, value in given.items() if value is not None
        }

    def check_length(self, steps: int) -> None:
        warmup = in_steps(self.warmup, steps)
        if warmup > steps:
            raise UserError(
                f"optim.warmup={self.warmup:g} is longer than the run, of {steps} steps. "
                "Use fewer steps of warm-up, or a share of the run such as optim.warmup=0.04."
            )
        if self.schedule == "wsd" and self.decay_start(steps) < warmup:
            raise UserError(
                f"optim.warmup={self.warmup:g} and optim.decay={self._decay:g} together are longer than the run, of "
                f"{steps} steps. Shorten one of them."
            )

    def decay_start(self, steps: int) -> int:
        """The last step before the decay: of the stable phase with wsd, and otherwise of the warm-up."""
        return steps - in_steps(self._decay, steps) if self.schedule == "wsd" else in_steps(self.warmup, steps)

    def at_batch_size(self, batch_size: int | None) -> Self:
        """With `lr` as the peak rate for steps of this many examples."""
        if self.reference_batch_size is None:
            return self
        if batch_size is None:
            raise UserError("optim.reference_batch_size needs a fixed step size. Use loader=examples, or set it null.")
        return replace(self, lr=self.lr * math.sqrt(batch_size / self.reference_batch_size), reference_batch_size=None)


@register("muon")
@dataclass(frozen=True)
class MuonConfig(OptimConfig):
    momentum: Fraction
    nesterov: bool
    ns_steps: Annotated[int, Interval(ge=1, lt=100)]
    adjust_lr_fn: Literal["match_rms_adamw", "original"]


@dataclass(frozen=True)
class PluginOptim(Plugin, OptimConfig):
    """Any `torch.optim.Optimizer`. Its first parameter gets the parameter groups."""

    betas: Any
    eps: Any  # Adafactor's is a pair

    @classmethod
    def provided(cls, target: Callable[..., Any], config_keys: Mapping[str, Any]) -> list[str]:
        return list(inspect.signature(target).parameters)[:1]

    @property
    def named(self) -> str:
        """For messages."""
        return f"{self.call.key}={getattr(self.call.target, '__name__', self.call.target)}"

    def _check_optimizer(self) -> None:
        for key, name, unset in (
            *(("betas", "betas", None), ("eps", "eps", None)),
            *(("weight_decay", "weight_decay", 0), ("final_weight_decay", "weight_decay", None)),
        ):
            if getattr(self, key) != unset and not self._takes(name):
                fix = f"optim.{key}={'null' if unset is None else unset}"
                raise UserError(f"{self.named} takes no `{name}`, so optim.{key} would be ignored. Set {fix}.")

    def _takes(self, name: str) -> bool:
        parameters = inspect.signature(self.call.target).parameters
        return name in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())

    def build(self, groups: list[dict[str, Any]]) -> "torch.optim.Optimizer":
        import torch

        ours = {field.name for field in fields(OptimConfig)}
        arguments = {key: value for key, value in self.call.arguments.items() if key not in ours}
        arguments |= {key: getattr(self, key) for key in ("lr", "weight_decay") if self._takes(key)}
        optimizer = self.call.target(groups, **arguments, **self.betas_and_eps())
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise UserError(f"{self.named} gave a {type(optimizer).__name__}. It must give a torch.optim.Optimizer.")
        return optimizer

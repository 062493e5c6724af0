import math
from dataclasses import dataclass, replace
from typing import Literal, Self

from harness.errors import UserError
from harness.schema import Fraction, NonNegative, Positive, PositiveInt, Share


@dataclass(frozen=True)
class OptimConfig:
    lr: NonNegative
    weight_decay: NonNegative
    betas: list[Fraction]
    eps: Positive
    warmup: NonNegative
    schedule: Literal["cosine", "linear", "constant"]
    final_lr_share: Share
    clip: Positive | None
    warmup_from_zero: bool = False
    min_lr: NonNegative = 0.0
    final_weight_decay: NonNegative | None = None
    reference_batch_size: PositiveInt | None = None

    def __post_init__(self) -> None:
        if len(self.betas) != 2:
            raise UserError(f"optim.betas={self.betas} must be two numbers, such as 'optim.betas=[0.9,0.999]'.")
        if self.warmup > 1 and not self.warmup.is_integer():
            raise UserError(
                f"optim.warmup={self.warmup} is neither a share of the run (below 1) nor a whole number of steps. "
                f"Did you mean optim.warmup={round(self.warmup)}?"
            )
        if self.schedule == "constant" and self.final_lr_share:
            raise UserError("optim.final_lr_share has no effect with optim.schedule=constant. Use cosine or linear.")

    def warmup_steps(self, total_steps: int) -> int:
        return round(self.warmup * total_steps if self.warmup < 1 else self.warmup)

    def at_batch_size(self, batch_size: int | None) -> Self:
        """With `lr` as the peak rate for steps of this many examples."""
        if self.reference_batch_size is None:
            return self
        if batch_size is None:
            raise UserError("optim.reference_batch_size needs a fixed step size. Use loader=examples, or set it null.")
        return replace(self, lr=self.lr * math.sqrt(batch_size / self.reference_batch_size), reference_batch_size=None)

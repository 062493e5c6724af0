from dataclasses import dataclass
from typing import Literal

from harness.errors import UserError
from harness.schema import Fraction, NonNegative, Positive, Share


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

"""Settings of SFT and DPO."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

from harness.errors import UserError
from harness.losses.config import LossConfig, Quality, Sizes, Workshop
from harness.schema import NonNegative, Positive, PositiveInt, Range

if TYPE_CHECKING:
    from harness.engine.loss import AnyLoss
    from harness.models.source import ModelSource


@dataclass(frozen=True)
class PolicyConfig(LossConfig):
    activation_checkpointing: bool
    chunk_size: PositiveInt | None

    demo_keys = ("train.steps", "loader.batch_size", "optim.lr")

    def sizes(self, source: ModelSource) -> Sizes:
        from harness.models.hollow import count_parameters, hollow_causal_lm

        return Sizes(trained=count_parameters(hollow_causal_lm(source)))

    def next_commands(self, run: str) -> dict[str, str]:
        return (
            {"Go on with DPO": f"harness train loss=dpo model.name={run}/export data.path=PAIRS"}
            if not self.reads_pairs
            else {}
        )


@dataclass(frozen=True)
class SftConfig(PolicyConfig):
    def build(self, workshop: Workshop) -> AnyLoss:
        from harness.losses.policy.policy import Policy
        from harness.losses.policy.sft import SftLoss

        return SftLoss(self, Policy.load(workshop))


@dataclass(frozen=True)
class DpoConfig(PolicyConfig):
    variant: Literal["dpo", "dpo_norm", "simpo", "wpo", "hinge", "ipo"]
    beta: Positive | None
    label_smoothing: Annotated[float, Range(at_least=0, below=0.5)]
    gamma_beta_ratio: NonNegative | None
    sft_weight: NonNegative

    quality = Quality("eval/reward_accuracy", higher_is_better=True)
    reads_pairs = True

    def __post_init__(self) -> None:
        if self.label_smoothing and self.variant in ("hinge", "ipo"):
            raise UserError(f"loss.label_smoothing has no effect with loss.variant={self.variant}. Set it to 0.")
        if self.gamma_beta_ratio is not None and self.variant != "simpo":
            raise UserError("loss.gamma_beta_ratio is SimPO's margin. Set loss.variant=simpo, or drop it.")

    @property
    def per_token(self) -> bool:
        """Whether rewards are means over an answer's tokens, and not sums."""
        return self.variant in ("dpo_norm", "simpo", "ipo")

    @property
    def strength(self) -> float:
        return self.beta or {"dpo_norm": 5.0, "simpo": 2.0}.get(self.variant, 0.1)

    @property
    def margin(self) -> float:
        return (0.3 if self.gamma_beta_ratio is None else self.gamma_beta_ratio) if self.variant == "simpo" else 0.0

    def build(self, workshop: Workshop) -> AnyLoss:
        from harness.losses.policy.dpo import DpoLoss
        from harness.losses.policy.policy import Policy
        from harness.losses.policy.reference import Reference

        policy = Policy.load(workshop)
        score = partial(Reference.load_or_score, policy, workshop, self.chunk_size)
        return DpoLoss(self, policy, None if self.variant == "simpo" else score)

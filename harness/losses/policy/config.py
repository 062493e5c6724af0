"""Config classes of SFT and DPO."""

from __future__ import annotations

import shlex
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from annotated_types import Interval, MinLen

from harness.config.compose import as_override
from harness.config.fields import Count, NonNegative, Positive, PositiveInt
from harness.config.targets import register
from harness.errors import UserError
from harness.losses.config import BuildContext, LossConfig, Panel, Quality, Sizes
from harness.models.config import DtypeName
from harness.terminal import command_line

if TYPE_CHECKING:
    from harness.engine.loss import AnyLoss
    from harness.losses.policy.base import PolicyLoss, PolicyOptions
    from harness.losses.policy.dpo import DpoObjective
    from harness.models.source import ModelSource

_SAMPLES = Panel("Samples", "eval/samples", "table")


@dataclass(frozen=True)
class PolicyConfig(LossConfig):
    activation_checkpointing: bool
    chunk_size: PositiveInt | None
    _: KW_ONLY
    # The defaults are for runs that were recorded without these keys.
    balance_weight: NonNegative | None = 0.0
    export_dtype: DtypeName | None = "float32"
    samples: Count = 0
    sample_prompts: list[Annotated[str, MinLen(1)]] | None = None
    sample_tokens: PositiveInt = 32

    takes_adapter = True
    demo_keys = ("train.steps", "loader.batch_size", "optim.lr")
    may_change_on_resume: ClassVar[tuple[str, ...]] = (
        *("chunk_size", "activation_checkpointing", "export_dtype", "samples", "sample_prompts", "sample_tokens"),
    )

    def idle_keys(self) -> dict[str, str]:
        if not self.samples:
            return {"loss.sample_": "loss.samples is 0. Raise it"}
        return {"loss.samples": "loss.sample_prompts is set. Drop one of them"} if self.sample_prompts else {}

    def with_samples(self, loss: PolicyLoss[Any], context: BuildContext) -> AnyLoss:
        from harness.losses.policy.samples import SampleWriter

        if self.samples:
            loss.samples = SampleWriter(loss.model, context, self.samples, self.sample_prompts, self.sample_tokens)
        return loss

    def sizes(self, source: ModelSource) -> Sizes:
        from harness.models.meta_init import meta_causal_lm
        from harness.models.structure import count_parameters

        model = meta_causal_lm(source)
        shapes = (each.shape for each in model.parameters() if each.ndim > 1)
        return Sizes(count_parameters(model), per_lora_rank=sum(each[:-2].numel() * sum(each[-2:]) for each in shapes))

    def options(self) -> PolicyOptions:
        from harness.losses.policy.base import PolicyOptions

        return PolicyOptions(self.activation_checkpointing, self.chunk_size, self.balance_weight)


@register("sft")
@dataclass(frozen=True)
class SftConfig(PolicyConfig):
    dashboard_title = "SFT"
    panels = (Panel("Token accuracy", "eval/accuracy"), _SAMPLES)

    def next_commands(self, run: str) -> dict[str, str]:
        model = as_override("model.name", f"{shlex.split(run)[0]}/export")
        return {"Go on with DPO": command_line("harness", "train", "loss=dpo", model, "data.path=PAIRS")}

    def build(self, context: BuildContext) -> AnyLoss:
        from harness.losses.policy.sft import SftLoss

        loss = SftLoss(context.trainable_model(self.export_dtype), self.options())
        return self.with_samples(loss, context)


@register("dpo")
@dataclass(frozen=True)
class DpoConfig(PolicyConfig):
    variant: Literal["dpo", "dpo_norm", "simpo", "wpo", "hinge", "ipo"]
    beta: Positive | None
    label_smoothing: Annotated[float, Interval(ge=0, lt=0.5)]
    gamma_beta_ratio: NonNegative | None
    sft_weight: NonNegative
    reference: str | None = None

    quality = Quality("eval/reward_accuracy", higher_is_better=True)
    reads_pairs = True
    path_keys = ("reference",)
    may_change_on_resume = (*PolicyConfig.may_change_on_resume, "reference")  # its contents are compared instead
    dashboard_title = "DPO"
    panels = (
        Panel("Reward accuracy", "eval/reward_accuracy"),
        Panel("Reward margin", "eval/reward_margin"),
        Panel("Rewards", r"eval/reward_(chosen|rejected)", "lines"),
        _SAMPLES,
    )

    def __post_init__(self) -> None:
        if self.label_smoothing and self.variant in ("hinge", "ipo"):
            raise UserError(f"loss.label_smoothing has no effect with loss.variant={self.variant}. Set it to 0.")
        if self.gamma_beta_ratio is not None and self.variant != "simpo":
            raise UserError("loss.gamma_beta_ratio is SimPO's margin. Set loss.variant=simpo, or drop it.")
        if self.reference and self.variant == "simpo":
            raise UserError("loss.variant=simpo has no reference model. Drop loss.reference.")

    def objective(self) -> DpoObjective:
        from harness.losses.policy.dpo import DpoObjective

        beta = self.beta or {"dpo_norm": 5.0, "simpo": 2.0}.get(self.variant, 0.1)
        margin = (0.3 if self.gamma_beta_ratio is None else self.gamma_beta_ratio) if self.variant == "simpo" else 0.0
        return DpoObjective(self.variant, beta, self.label_smoothing, margin, self.sft_weight)

    def build(self, context: BuildContext) -> AnyLoss:
        from harness.losses.policy.dpo import DpoLoss
        from harness.losses.policy.reference import Reference

        other = context.second_source(self.reference, "loss.reference") if self.reference else None
        policy = context.trainable_model(self.export_dtype)
        score = partial(Reference.load_or_score, policy, other, context, self.chunk_size)
        loss = DpoLoss(policy, self.options(), self.objective(), None if self.variant == "simpo" else score)
        return self.with_samples(loss, context)

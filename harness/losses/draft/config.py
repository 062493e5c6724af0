"""Config classes of the draft methods."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from harness.config.fields import Count, NonNegative, PositiveFraction, PositiveInt, UnitInterval
from harness.config.targets import Plugin, register
from harness.errors import UserError
from harness.losses.draft.architecture import (
    Architecture,
    CustomSpec,
    DFlash2Spec,
    Eagle3Spec,
    GruHeadSpec,
    HeadSpec,
    MarkovHeadSpec,
    choose_mask_token,
    choose_target_layers,
    eagle3_layers,
    spread_layers,
)
from harness.losses.draft.base_config import DraftConfig

if TYPE_CHECKING:
    from harness.losses.config import BuildContext
    from harness.losses.draft.model import Draft
    from harness.losses.draft.target import Target
    from harness.losses.draft.warm_start import NamedWeights
    from harness.models.source import ModelSource


@dataclass(frozen=True)
class BlockDraftConfig(DraftConfig):
    num_layers: PositiveInt
    block_size: PositiveInt
    mask_token_id: Count | None
    _: KW_ONLY
    sliding_layers: list[Count] | None = None
    causal_blocks: bool | None = None

    demo_keys = (*DraftConfig.demo_keys, "loss.num_layers")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.block_size + self.shift < 2:
            raise UserError("loss.block_size=1 holds only the anchor and proposes nothing. Use 2 or more.")
        if self.sliding_layers is not None:
            if self.sliding_window is None:
                raise UserError("loss.sliding_layers names layers that have no window. Set loss.sliding_window too.")
            if not self.sliding_layers or max(self.sliding_layers) >= self.num_layers:
                raise UserError(
                    f"loss.sliding_layers={self.sliding_layers} must name layers from 0 to {self.num_layers - 1}. "
                    "null means all."
                )

    @property
    def shift(self) -> int:
        return 0

    def head(self) -> HeadSpec:
        return None

    def method_fields(self, source: ModelSource) -> dict[str, Any]:
        every, depth = tuple(range(self.num_layers)), source.config.num_hidden_layers
        sliding = tuple(sorted(set(self.sliding_layers or every))) if self.sliding_window else ()
        return {
            "num_layers": self.num_layers,
            "target_layer_ids": choose_target_layers(
                self.target_layer_ids, spread_layers(self.num_layers, depth), depth
            ),
            "mask_token_id": choose_mask_token(self.mask_token_id, source.tokenizer, source.config.vocab_size),
            "block_size": self.block_size,
            "shift": self.shift,
            "head": self.head(),
            "sliding_layers": sliding,
            "causal_layers": sliding if self.causal_blocks is None else every * self.causal_blocks,
        }


@register("dspark")
@dataclass(frozen=True)
class DSparkConfig(BlockDraftConfig):
    loss_decay_gamma: NonNegative | None
    markov_rank: PositiveInt
    markov_head_type: Literal["vanilla", "gated", "rnn"]
    confidence_head_with_markov: bool
    ce_weight: NonNegative
    l1_weight: NonNegative
    confidence_weight: NonNegative

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.ce_weight or self.l1_weight):
            raise UserError("loss.ce_weight and loss.l1_weight are both 0, so no token would be learnt. Raise one.")

    @property
    def shift(self) -> int:
        return 1

    def head(self) -> HeadSpec:
        return MarkovHeadSpec(self.markov_head_type, self.markov_rank, self.confidence_head_with_markov)

    def method(self) -> tuple[type[Draft], dict[str, Any]]:
        from harness.losses.draft.methods.dspark import DSpark

        return DSpark, {name: getattr(self, name) for name in ("ce_weight", "l1_weight", "confidence_weight")}


@register("domino")
@dataclass(frozen=True)
class DominoConfig(BlockDraftConfig):
    shift_label: bool
    loss_decay_gamma: NonNegative | None
    gru_hidden_dim: PositiveInt
    emb_dim: PositiveInt
    pure_draft_prefix_len: Count
    lambda_base: UnitInterval
    lambda_base_decay: UnitInterval

    def __post_init__(self) -> None:
        super().__post_init__()
        proposals = self.block_size - 1 + self.shift
        if self.pure_draft_prefix_len >= proposals:
            raise UserError(
                f"loss.pure_draft_prefix_len={self.pure_draft_prefix_len} leaves the GRU none of the block's "
                f"{proposals} proposals. Use at most {proposals - 1}, or loss=dflash."
            )

    @property
    def shift(self) -> int:
        return int(self.shift_label)

    def head(self) -> HeadSpec:
        return GruHeadSpec(self.gru_hidden_dim, self.emb_dim, self.pure_draft_prefix_len)

    def idle_keys(self) -> dict[str, str]:
        fade = {} if self.lambda_base else {"loss.lambda_base_decay": "loss.lambda_base is 0. Raise it"}
        return super().idle_keys() | fade

    def method(self) -> tuple[type[Draft], dict[str, Any]]:
        from harness.losses.draft.methods.domino import Domino

        return Domino, {"lambda_base": self.lambda_base, "lambda_base_decay": self.lambda_base_decay}


@register("dflash")
@dataclass(frozen=True)
class DFlashConfig(BlockDraftConfig):
    loss_decay_gamma: NonNegative | None

    def method(self) -> tuple[type[Draft], dict[str, Any]]:
        from harness.losses.draft.model import BlockDraft

        return BlockDraft, {}


@register("dpace")
@dataclass(frozen=True)
class DPaceConfig(BlockDraftConfig):
    dpace_alpha: UnitInterval
    dpace_weighting: Literal["full", "cumulative", "continuation"]

    def method(self) -> tuple[type[Draft], dict[str, Any]]:
        from harness.losses.draft.methods.dpace import DPace

        return DPace, {"alpha": self.dpace_alpha, "weighting": self.dpace_weighting}


@register("dflash2")
@dataclass(frozen=True)
class DFlash2Config(BlockDraftConfig):
    loss_decay_gamma: NonNegative | None
    conv_kernel_size: PositiveInt
    conv_group_size: PositiveInt
    selector_rank: PositiveInt
    selector_top_k: PositiveInt
    selector_weight: NonNegative

    def head(self) -> HeadSpec:
        return DFlash2Spec(self.selector_rank, self.selector_top_k, self.conv_kernel_size, self.conv_group_size)

    def method_fields(self, source: ModelSource) -> dict[str, Any]:
        hidden, tokens = source.config.hidden_size, self.draft_vocab_size or source.config.vocab_size
        if hidden % self.conv_group_size:
            raise UserError(
                f"loss.conv_group_size={self.conv_group_size} does not divide the target's hidden size, {hidden}. "
                f"Try {math.gcd(hidden, self.conv_group_size)}."
            )
        for key, size, what in (("conv_kernel_size", self.block_size, "slots"), ("selector_top_k", tokens, "tokens")):
            if getattr(self, key) > size:
                raise UserError(f"loss.{key}={getattr(self, key)} is more than the draft's {size} {what}. Lower it.")
        return super().method_fields(source)

    def method(self) -> tuple[type[Draft], dict[str, Any]]:
        from harness.losses.draft.methods.dflash2 import DFlash2

        return DFlash2, {"selector_weight": self.selector_weight}


@register("eagle3")
@dataclass(frozen=True)
class Eagle3Config(DraftConfig):
    ttt_steps: PositiveInt
    step_decay: PositiveFraction
    train_lm_head: bool
    norm_before_residual: bool
    norm_before_fc: bool
    fc_norm: bool
    norm_output: bool
    copy_init: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.norm_before_fc and self.fc_norm:
            raise UserError("loss.norm_before_fc and loss.fc_norm both normalise the target's states. Choose one.")
        if self.copy_init and self.warm_start is not None:
            raise UserError(
                "loss.copy_init and loss.warm_start both give the initial weights. Set loss.copy_init=false."
            )

    @property
    def gamma(self) -> float | None:
        return None if self.step_decay == 1 else -1 / math.log(self.step_decay)

    def method_fields(self, source: ModelSource) -> dict[str, Any]:
        depth = source.config.num_hidden_layers
        return {
            "num_layers": 1,
            "target_layer_ids": choose_target_layers(self.target_layer_ids, eagle3_layers(depth), depth),
            "mask_token_id": 0,  # unused
            "block_size": self.ttt_steps,
            "shift": 1,
            "head": Eagle3Spec(self.norm_before_residual, self.norm_before_fc, self.fc_norm, self.norm_output),
            "sliding_layers": (0,) if self.sliding_window else (),
        }

    def method(self) -> tuple[type[Draft], dict[str, Any]]:
        from harness.losses.draft.methods.eagle3 import Eagle3

        return Eagle3, {"train_lm_head": self.train_lm_head}

    def initial_weights(self, shape: Architecture, target: Target, context: BuildContext) -> NamedWeights:
        from harness.losses.draft.methods.induction import induction_weights, sample_states

        if not self.copy_init:
            return ()
        features, tokens = sample_states(target, context.splits.train, shape)
        return induction_weights(shape, features, tokens, target.embedding_weight, target.output_weight)


@dataclass(frozen=True)
class PluginDraft(Plugin, BlockDraftConfig):
    """For a `_target_` that subclasses `BlockDraft`."""

    loss_decay_gamma: NonNegative | None
    shift_label: bool

    provides = ("architecture",)

    def __post_init__(self) -> None:
        super().__post_init__()
        bases = {
            base.__name__
            for base in getattr(self.call.target, "__mro__", ())
            if base.__module__.startswith(f"{__package__}.")
        }
        if bases != {"BlockDraft", "Draft"}:
            raise UserError(
                f"{self.call.key} must subclass harness.api.BlockDraft, and no built-in method. "
                "Copy that method's head instead."
            )

    @classmethod
    def wraps(cls, target: Callable[..., Any]) -> bool:
        """By name, so that checking another loss's config imports no torch."""
        return any(base.__module__ == f"{__package__}.model" for base in getattr(target, "__mro__", ()))

    @property
    def shift(self) -> int:
        return int(self.shift_label)

    def head(self) -> CustomSpec:
        kind, arguments = self.method()
        return CustomSpec(f"{kind.__module__}.{kind.__qualname__}", partial(kind, **arguments))

    def method(self) -> tuple[Any, dict[str, Any]]:
        return self.call.target, dict(self.call.arguments)

    def next_commands(self, run: str) -> dict[str, str]:
        return {"Decode with it": f"harness decode {run}"}

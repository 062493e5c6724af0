"""Settings of the block-parallel draft methods."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from harness.errors import UserError
from harness.losses.config import LossConfig, Quality, Sizes, Workshop
from harness.losses.draft.architecture import Architecture, GruHeadSpec, HeadSpec, MarkovHeadSpec, describe_draft
from harness.schema import Count, NonNegative, Positive, PositiveInt, Range, Share

if TYPE_CHECKING:
    from harness.data.config import DataConfig
    from harness.data.examples import Splits
    from harness.engine.loss import AnyLoss
    from harness.losses.draft.loss import DraftLoss
    from harness.models.source import ModelSource


@dataclass(frozen=True)
class DraftConfig(LossConfig):
    num_layers: PositiveInt
    target_layer_ids: list[Count] | None
    block_size: PositiveInt
    num_anchors: PositiveInt
    mask_token_id: Count | None
    draft_vocab_size: PositiveInt | None
    feature_cache: bool
    head_lr_scale: Positive
    attention: Literal["auto", "sdpa", "flex"]
    chunk_size: PositiveInt | None
    warm_start: str | None
    decode_prompts: Count
    decode_tokens: Annotated[int, Range(at_least=2)]

    quality = Quality("eval/accepted_length", higher_is_better=True)
    demo_keys = ("train.steps", "loader.batch_size", "loss.num_layers", "loss.num_anchors")

    def __post_init__(self) -> None:
        ids = self.target_layer_ids
        if ids is not None and (not ids or ids != sorted(set(ids))):
            example = str(sorted(set(ids)) or [1]).replace(" ", "")
            raise UserError(
                f"loss.target_layer_ids={ids} must be distinct, increasing and not empty. "
                f"Did you mean 'loss.target_layer_ids={example}'?"
            )

        if self.block_size + self.shift < 2:
            raise UserError("loss.block_size=1 holds only the anchor and proposes nothing. Use 2 or more.")

    @property
    def shift(self) -> int:
        return 0

    @property
    def gamma(self) -> float | None:
        """Slots weigh exp(-(depth - 1) / gamma); None weighs them equally."""
        return getattr(self, "loss_decay_gamma", None)

    def head(self) -> HeadSpec:
        return None

    def architecture(self, source: ModelSource) -> Architecture:
        from harness.losses.draft.warm_start import warm_architecture

        shape = describe_draft(self, source)
        return shape if self.warm_start is None else warm_architecture(self.warm_start, shape, source)

    def method(self) -> type[DraftLoss[Any]]:
        raise NotImplementedError

    def sizes(self, source: ModelSource) -> Sizes:
        from harness.losses.draft.files import hollow_draft
        from harness.models.hollow import count_parameters, hollow_causal_lm

        draft, target = hollow_draft(self.architecture(source)), hollow_causal_lm(source)
        return Sizes(trained=count_parameters(draft), frozen=count_parameters(target))

    def load_data(self, data: DataConfig, source: ModelSource) -> Splits[Any]:
        from harness.losses.draft.anchors import require_anchors

        self.architecture(source)  # refuses a bad layer, mask id or warm start before the data is tokenised
        splits = super().load_data(data, source)
        require_anchors(splits.train, self.method().eligible, data.path or "The built-in data")
        return splits

    def idle_keys(self) -> dict[str, str]:
        return {} if self.decode_prompts else {"loss.decode_tokens": "loss.decode_prompts is 0. Raise it"}

    def next_commands(self, run: str) -> dict[str, str]:
        layout = " --layout speculators" if self.draft_vocab_size else ""
        servable = not self.draft_vocab_size or self.head() is None or getattr(self.head(), "kind", "") == "vanilla"
        return {"Decode with it": f"harness decode {run}"} | (
            {"Serve it": f"harness export {run}{layout}"} if servable else {}
        )

    def build(self, workshop: Workshop) -> AnyLoss:
        from harness.losses.draft.build import build_draft_loss

        return build_draft_loss(self, workshop)


@dataclass(frozen=True)
class DSparkConfig(DraftConfig):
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

    def method(self) -> type[DraftLoss[Any]]:
        from harness.losses.draft.dspark import DSparkLoss

        return DSparkLoss


@dataclass(frozen=True)
class DominoConfig(DraftConfig):
    shift_label: bool
    loss_decay_gamma: NonNegative | None
    gru_hidden_dim: PositiveInt
    emb_dim: PositiveInt
    pure_draft_prefix_len: Count
    lambda_base: Share
    lambda_base_decay: Share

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

    def method(self) -> type[DraftLoss[Any]]:
        from harness.losses.draft.domino import DominoLoss

        return DominoLoss


@dataclass(frozen=True)
class DFlashConfig(DraftConfig):
    loss_decay_gamma: NonNegative | None

    def method(self) -> type[DraftLoss[Any]]:
        from harness.losses.draft.dflash import DFlashLoss

        return DFlashLoss


@dataclass(frozen=True)
class DPaceConfig(DraftConfig):
    dpace_alpha: Share
    dpace_weighting: Literal["full", "cumulative", "continuation"]

    def method(self) -> type[DraftLoss[Any]]:
        from harness.losses.draft.dflash import DPaceLoss

        return DPaceLoss

"""Config classes of the block-parallel draft methods."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from annotated_types import Interval

from harness.config.fields import Count, NonNegative, PositiveInt, UnitInterval
from harness.config.targets import register
from harness.errors import UserError
from harness.losses.config import BuildContext, LossConfig, Panel, Quality, Sizes
from harness.losses.draft.architecture import (
    Architecture,
    DraftHyperparameters,
    GruHeadSpec,
    HeadSpec,
    MarkovHeadSpec,
    backbone_sizes,
    choose_mask_token,
    choose_target_layers,
)
from harness.losses.draft.layouts import LAYOUTS
from harness.terminal import command_line

if TYPE_CHECKING:
    from harness.data.config import DataConfig
    from harness.data.examples import Splits
    from harness.losses.draft.loss import DraftLoss, Objective
    from harness.models.source import ModelSource


@dataclass(frozen=True)
class DraftConfig(DraftHyperparameters, LossConfig):
    num_layers: PositiveInt
    target_layer_ids: list[Count] | None
    block_size: PositiveInt
    mask_token_id: Count | None
    draft_vocab_size: PositiveInt | None
    feature_cache: bool
    warm_start: str | None
    decode_prompts: Count
    decode_tokens: Annotated[int, Interval(ge=2)]

    quality = Quality("eval/accepted_length", higher_is_better=True)
    demo_keys = ("train.steps", "loader.batch_size", "loss.num_layers", "loss.num_anchors")
    may_change_on_resume = ("chunk_size", "attention", "feature_cache", "decode_prompts", "decode_tokens")
    export_layouts = LAYOUTS
    dashboard_title = "drafts"
    panels = (
        Panel("Accepted length, by real decoding", "eval/accepted_length"),
        Panel("Accepted length, as training estimates it", "eval/tau_greedy"),
        Panel("Accuracy by position in the block", r"eval/accuracy_position_\d+", "lines"),
        Panel("Acceptance by position", "eval/acceptance", "table"),
    )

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

    def head(self) -> HeadSpec:
        return None

    def objective(self) -> Objective:
        raise NotImplementedError

    def architecture(self, source: ModelSource) -> Architecture:
        from harness.losses.draft.files import warm_architecture

        shape = self._new_architecture(source)
        return shape if self.warm_start is None else warm_architecture(self.warm_start, shape, source)

    def sizes(self, source: ModelSource) -> Sizes:
        from harness.losses.draft.files import meta_draft
        from harness.models.meta_init import meta_causal_lm
        from harness.models.structure import count_parameters

        draft, target = meta_draft(self.architecture(source)), meta_causal_lm(source)
        return Sizes(trained=count_parameters(draft), frozen=count_parameters(target))

    def load_data(self, data: DataConfig, source: ModelSource) -> Splits[Any]:
        from harness.losses.draft.blocks import require_anchors

        source.require_own_vocabulary()
        self.architecture(source)  # refuses a bad layer, mask id or warm start before the data is tokenised
        splits = super().load_data(data, source)
        require_anchors(splits.train, self.objective().eligible, data.describe() or "The built-in data")
        return splits

    def idle_keys(self) -> dict[str, str]:
        return {} if self.decode_prompts else {"loss.decode_tokens": "loss.decode_prompts is 0. Raise it"}

    def next_commands(self, run: str) -> dict[str, str]:
        layout = " --layout speculators" if self.draft_vocab_size else ""
        servable = not self.draft_vocab_size or self.head() is None or getattr(self.head(), "kind", "") == "vanilla"
        serve = {"Serve it": f"harness export {run}{layout}"} if servable else {}
        return {"Decode with it": f"harness decode {run}"} | serve

    def build(self, context: BuildContext) -> DraftLoss:
        from harness.distributed.device import kind_of
        from harness.losses.draft.decoding.evaluation import DecodeEvaluation
        from harness.losses.draft.files import initial_draft
        from harness.losses.draft.loss import DraftLoss
        from harness.losses.draft.target import Target
        from harness.models.language_model import LanguageModel
        from harness.models.meta_init import build_sharded

        source, device = context.source, context.world.device
        if self.attention == "flex" and kind_of(device) != "cuda":
            raise UserError(f"loss.attention=flex cannot train on {kind_of(device)}. Use loss.attention=sdpa.")
        shape = self.architecture(source)
        draft, own_rows = build_sharded(
            lambda: initial_draft(shape, self.warm_start, context.splits.train), context.shard
        )
        if context.shard is None:
            draft.to(device)
        elif shape.draft_vocab_size is not None:
            draft.d2t = draft.d2t.to(device)
        model = LanguageModel.load(source, context.dtype, device, packs=context.packs)
        target = Target(model, draft.architecture.target_layer_ids, needs_last_state=self.objective().needs_teacher)
        if self.feature_cache and context.trains:
            target.use_cache(context)
        final_decode = DecodeEvaluation.on_held_out(context, model, self.decode_prompts, self.decode_tokens)
        return DraftLoss(draft, target, self.objective(), self, final_decode, own_rows, source.stored_dtype)

    def convert_export(
        self, saved: Path, layout: str, source: ModelSource, output: Path, dtype: str | None = None
    ) -> str:
        from harness.losses.draft.export import export_draft

        command = command_line(*export_draft(saved, layout, source, self.num_anchors, output, dtype))
        if layout != "deepspec":
            return f"Wrote {output}. Serve it with:\n\n  {command}"
        ignored = " and ".join(source.settings.text_keys)
        caveat = f"\n\nIt uses the target's own tokeniser and template, not {ignored}." if ignored else ""
        return f"Wrote {output}. Evaluate it from DeepSpec's repository with:\n\n  {command}{caveat}"

    def _new_architecture(self, source: ModelSource) -> Architecture:
        target = source.config
        if (self.draft_vocab_size or 0) >= target.vocab_size:
            raise UserError(
                f"loss.draft_vocab_size={self.draft_vocab_size} is not below the target's {target.vocab_size} tokens. "
                "Lower it, or set it to null for the full vocabulary."
            )
        return Architecture(
            **backbone_sizes(target),
            num_layers=self.num_layers,
            num_target_layers=target.num_hidden_layers,
            target_layer_ids=choose_target_layers(self.target_layer_ids, self.num_layers, target.num_hidden_layers),
            mask_token_id=choose_mask_token(self.mask_token_id, source.tokenizer, target.vocab_size),
            block_size=self.block_size,
            shift=self.shift,
            head=self.head(),
            draft_vocab_size=self.draft_vocab_size,
        )


@register("dspark")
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

    def convert_export(
        self, saved: Path, layout: str, source: ModelSource, output: Path, dtype: str | None = None
    ) -> str:
        from harness.losses.draft.export import scales_embedding

        message = super().convert_export(saved, layout, source, output, dtype)
        if layout == "sglang" and scales_embedding(source):
            message += (
                "\n\nSGLang may give DSpark this target's scaled embeddings, though it was trained on the plain rows. "
                "Compare its accepted length with that of `harness decode`, or use --layout speculators."
            )
        return message

    def objective(self) -> Objective:
        from harness.losses.draft.objectives import DSparkObjective

        return DSparkObjective(self.ce_weight, self.l1_weight, self.confidence_weight)


@register("domino")
@dataclass(frozen=True)
class DominoConfig(DraftConfig):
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

    def convert_export(
        self, saved: Path, layout: str, source: ModelSource, output: Path, dtype: str | None = None
    ) -> str:
        caveat = "SGLang may not apply Domino's head. Compare its accepted length with that of `harness decode`."
        return f"{super().convert_export(saved, layout, source, output, dtype)}\n\n{caveat}"

    def objective(self) -> Objective:
        from harness.losses.draft.objectives import DominoObjective

        return DominoObjective(self.lambda_base, self.lambda_base_decay)


@register("dflash")
@dataclass(frozen=True)
class DFlashConfig(DraftConfig):
    loss_decay_gamma: NonNegative | None

    def objective(self) -> Objective:
        from harness.losses.draft.objectives import DFlashObjective

        return DFlashObjective()


@register("dpace")
@dataclass(frozen=True)
class DPaceConfig(DraftConfig):
    dpace_alpha: UnitInterval
    dpace_weighting: Literal["full", "cumulative", "continuation"]

    def objective(self) -> Objective:
        from harness.losses.draft.objectives import DPaceObjective

        return DPaceObjective(self.dpace_alpha, self.dpace_weighting)

"""The keys that every draft method has, and how a draft loss is built from them. Imports no torch."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from annotated_types import Interval

from harness.config.fields import Count, PositiveInt
from harness.errors import UserError
from harness.losses.config import BuildContext, LossConfig, Panel, Quality, Sizes
from harness.losses.draft.architecture import Architecture, DraftHyperparameters, backbone_sizes
from harness.losses.draft.layouts import LAYOUTS

if TYPE_CHECKING:
    from harness.data.config import DataConfig
    from harness.data.examples import Splits
    from harness.losses.draft.loss import DraftLoss
    from harness.losses.draft.model import Draft
    from harness.losses.draft.target import Target
    from harness.losses.draft.warm_start import NamedWeights
    from harness.models.source import ModelSource


@dataclass(frozen=True)
class DraftConfig(DraftHyperparameters, LossConfig):
    target_layer_ids: list[Count] | None
    draft_vocab_size: PositiveInt | None
    feature_cache: bool
    warm_start: str | None
    decode_prompts: Count
    decode_tokens: Annotated[int, Interval(ge=2)]
    _: KW_ONLY
    sliding_window: PositiveInt | None = None
    window_from_anchor: bool = False
    regenerate: bool = False

    quality = Quality("eval/accepted_length", higher_is_better=True)
    demo_keys = tuple[str, ...](["train.steps", "loader.batch_size", "loss.num_anchors"])
    may_change_on_resume = ("chunk_size", "attention", "feature_cache", "decode_prompts", "decode_tokens")
    has_target = True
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
        if self.window_from_anchor and self.sliding_window is None:
            raise UserError("loss.window_from_anchor places a window that is not there. Set loss.sliding_window too.")

    def method(self) -> tuple[type[Draft], dict[str, Any]]:
        """Its class, and the arguments that follow the architecture."""
        raise NotImplementedError

    def method_fields(self, source: ModelSource) -> dict[str, Any]:
        """Those of `Architecture` that depend on the method."""
        raise NotImplementedError

    def new_draft(self, shape: Architecture) -> Draft:
        kind, arguments = self.method()
        return kind(shape, **arguments)

    def initial_weights(self, shape: Architecture, target: Target, context: BuildContext) -> NamedWeights:
        """Those of a new draft that are not random. Every rank must call it."""
        return ()

    def architecture(self, source: ModelSource) -> Architecture:
        from harness.losses.draft.warm_start import warm_architecture

        target = source.config
        if (self.draft_vocab_size or 0) >= target.vocab_size:
            raise UserError(
                f"loss.draft_vocab_size={self.draft_vocab_size} is not below the target's {target.vocab_size} tokens. "
                "Lower it, or set it to null for the full vocabulary."
            )
        shape = Architecture(
            **backbone_sizes(target),
            **self.method_fields(source),
            num_target_layers=target.num_hidden_layers,
            draft_vocab_size=self.draft_vocab_size,
            sliding_window=self.sliding_window,
            window_from_anchor=self.window_from_anchor,
        )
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
        require_anchors(splits.train, self.method()[0].eligible, data.describe() or "The built-in data")
        return splits

    def idle_keys(self) -> dict[str, str]:
        return {} if self.decode_prompts else {"loss.decode_tokens": "loss.decode_prompts is 0. Raise it"}

    def next_commands(self, run: str) -> dict[str, str]:
        return {"Decode with it": f"harness decode {run}", "Serve it": f"harness export {run}"}

    def build(self, context: BuildContext) -> DraftLoss:
        import torch

        from harness.distributed.device import is_simulated, kind_of
        from harness.losses.draft.decoding.evaluation import DecodeEvaluation
        from harness.losses.draft.files import check_shared_matrices, draft_folder
        from harness.losses.draft.loss import DraftLoss
        from harness.losses.draft.regenerated import with_regenerated_data
        from harness.losses.draft.servers import warn_if_unservable
        from harness.losses.draft.target import load_target
        from harness.losses.draft.warm_start import KEY, initial_draft
        from harness.models.meta_init import build_sharded

        source, device = context.source, context.world.device
        if self.attention == "flex" and kind_of(device) != "cuda":
            raise UserError(f"loss.attention=flex cannot train on {kind_of(device)}. Use loss.attention=sdpa.")
        shape, needs_teacher = self.architecture(source), self.method()[0].needs_teacher or self.row_loss != "ce"
        if context.trains and context.world.is_main:
            warn_if_unservable(shape, source)
        with torch.random.fork_rng(devices=[]):  # the draft's initial weights do not depend on how it is loaded
            target = load_target(context, shape.target_layer_ids, needs_last_state=needs_teacher)
        if self.regenerate and context.trains and not is_simulated():
            context = with_regenerated_data(context, target)
        takes_steps = context.trains and not context.only_evaluates
        if self.feature_cache and takes_steps:
            target.use_cache(context)

        saved = None if self.warm_start is None else draft_folder(self.warm_start, KEY, source)
        given = self.initial_weights(shape, target, context) if takes_steps and not is_simulated() else ()
        new, train = partial(self.new_draft, shape), context.splits.train
        draft, own_rows = build_sharded(
            partial(initial_draft, new, saved, train, target.output_weight, given), context.shard
        )
        if context.shard is None:
            draft.to(device)
        elif shape.draft_vocab_size is not None:
            draft.d2t = draft.d2t.to(device)
        if saved and not is_simulated():
            check_shared_matrices(saved, draft, target.embedding_weight, target.output_weight)

        decodes = self.decode_prompts and context.trains and not is_simulated()
        decoding = DecodeEvaluation(context, target, self.decode_prompts, self.decode_tokens) if decodes else None
        return DraftLoss(draft, target, self, decoding, own_rows, source.stored_dtype)

    def default_layout(self, saved: Path, source: ModelSource) -> str:
        from harness.losses.draft.export import first_layout

        return first_layout(saved, source)

    def convert_export(
        self, saved: Path, layout: str, source: ModelSource, output: Path, dtype: str | None = None
    ) -> str:
        from harness.losses.draft.export import convert_draft

        return convert_draft(saved, layout, source, self.num_anchors, output, dtype)

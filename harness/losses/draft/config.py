"""Settings of the block-parallel draft methods."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from harness.errors import UserError
from harness.losses.config import LossConfig, Workshop
from harness.losses.draft.architecture import Architecture, MarkovHeadSpec, describe_draft
from harness.schema import Count, NonNegative, PositiveInt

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
    chunk_size: PositiveInt | None

    demo_keys = ("train.steps", "loader.batch_size", "loss.num_layers", "loss.num_anchors")

    def __post_init__(self) -> None:
        ids = self.target_layer_ids
        if ids is not None and (not ids or ids != sorted(set(ids))):
            example = str(sorted(set(ids)) or [1]).replace(" ", "")
            raise UserError(
                f"loss.target_layer_ids={ids} must be distinct, increasing and not empty. "
                f"Did you mean 'loss.target_layer_ids={example}'?"
            )

    def architecture(self, source: ModelSource) -> Architecture:
        raise NotImplementedError

    def method(self) -> type[DraftLoss[Any]]:
        raise NotImplementedError

    def load_data(self, data: DataConfig, source: ModelSource) -> Splits[Any]:
        from harness.losses.draft.anchors import require_anchors

        self.architecture(source)  # refuses a bad layer or mask id before the data is tokenised
        splits = super().load_data(data, source)
        require_anchors(splits.train, self.method().eligible, data.path or "The built-in data")
        return splits

    def build(self, workshop: Workshop) -> AnyLoss:
        from harness.losses.draft.model import DraftModel
        from harness.losses.draft.target import Target

        architecture = self.architecture(workshop.source)
        draft = DraftModel(architecture)
        return self.method()(self, draft, Target.load(workshop, architecture.target_layer_ids))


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

    def architecture(self, source: ModelSource) -> Architecture:
        head = MarkovHeadSpec(self.markov_head_type, self.markov_rank, self.confidence_head_with_markov)
        return describe_draft(self, source, shift=1, head=head)

    def method(self) -> type[DraftLoss[Any]]:
        from harness.losses.draft.dspark import DSparkLoss

        return DSparkLoss

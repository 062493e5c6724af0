"""The loss that all draft methods share: anchors, blocks and target features. The draft brings its objective."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from harness.data.batch import TextBatch
from harness.distributed.device import FastPath
from harness.distributed.parallel import forward_method
from harness.engine.loss import Loss, Output, ParameterGroup, Prepared, Step
from harness.engine.observer import Findings
from harness.losses.draft.architecture import DraftHyperparameters
from harness.losses.draft.attention import attention_for
from harness.losses.draft.batch import DraftBatch
from harness.losses.draft.blocks import Blocks, build_blocks, sample_anchors, slot_mean
from harness.losses.draft.decoding.evaluation import DecodeEvaluation
from harness.losses.draft.files import save_draft
from harness.losses.draft.model import BackboneInputs, Draft
from harness.losses.draft.probes import attention_path, head_path
from harness.losses.draft.target import Features, Target
from harness.losses.draft.vocabulary import VocabularyHead
from harness.models.saving import weights_under


@dataclass(frozen=True)
class DraftInputs:
    batch: TextBatch
    blocks: Blocks
    indices: list[int]  # of the examples, on the host; none for a filler
    step: Step


class DraftLoss(Loss[TextBatch, DraftInputs]):
    def __init__(
        self,
        draft: Draft,
        target: Target,
        config: DraftHyperparameters,
        decoding: DecodeEvaluation | None = None,
        own_rows: dict[str, Tensor] | None = None,  # of a draft on the meta device
        served_dtype: torch.dtype = torch.float32,  # what its export tells a loader to compute in
    ) -> None:
        super().__init__()
        self.draft, self.target = draft, target
        self.fused_head = head_path(draft.architecture, config.row_loss, draft.probe_head)
        self.flex = attention_path(draft.architecture)
        self.flex.enabled = config.attention == "flex"  # even with train.fast_paths=false
        self.config, self.decoding, self._own_rows = config, decoding, own_rows or {}
        self._served_dtype, self.head = served_dtype, self._new_head()
        self._layer_weights = sum(
            parameter.numel() for layer in draft.decoder_layers() for parameter in layer.parameters()
        )

    def initial_rows(self, name: str, rows: slice) -> Tensor:
        return self._own_rows.pop(name.removeprefix("draft."))

    def after_restore(self) -> None:
        """The saved draft vocabulary counts, even if the data would now give another."""
        self.head = self._new_head()

    def prepare_batch(self, batch: TextBatch, step: Step) -> Prepared[DraftInputs]:
        self.target.prefetch(batch, training=step.training)
        anchors = sample_anchors(batch, step, self.config.num_anchors, self.draft.eligible)
        return self.prepare_anchored(batch, anchors, step)

    def prepare_anchored(
        self, batch: TextBatch, anchors: Sequence[NDArray[np.int64]], step: Step
    ) -> Prepared[DraftInputs]:
        shape = self.draft.architecture
        blocks = build_blocks(
            batch,
            anchors,
            block_size=shape.block_size,
            shift=shape.shift,
            stop_at_non_target=self.draft.stop_at_non_target,
            gamma=self.config.gamma,
        )
        draft_flops = self._draft_flops(blocks, sum(map(len, anchors)))
        return Prepared(
            DraftInputs(batch, blocks, [] if batch.is_filler else batch.index.tolist(), step),
            denominators=dict.fromkeys(self.draft.terms, self.draft.denominator(batch, blocks)),
            is_empty=len(blocks.slots.indices) == 0,
            flops=draft_flops + self.target.forward_flops(batch),
            work=draft_flops + self.target.forward_flops(batch, with_padding=True),
        )

    def forward(self, inputs: DraftInputs) -> Output:
        return self.objective(inputs, self.target.features(inputs.batch, inputs.indices, training=inputs.step.training))

    def objective(self, inputs: DraftInputs, features: Features) -> Output:
        hidden, blocks, ids = self.slot_states(inputs, features.layer_states), inputs.blocks, inputs.batch.input_ids
        teacher = features.last[blocks.slots.sources]
        batch = DraftBatch(hidden, self.target.embedding_weight, inputs.step, blocks, ids.flatten(), teacher, self.head)
        terms, metrics = self.draft.objective(batch)
        coverage = {} if self.head.tokens is None else {"vocab_coverage": slot_mean(batch.labels >= 0)}
        return Output(terms, {**metrics, **coverage})

    def slot_states(self, inputs: DraftInputs, layer_states: Tensor) -> Tensor:
        ids, positions = inputs.batch.input_ids.flatten(), inputs.batch.position_ids.flatten()
        anchors = inputs.blocks.anchors
        backbone_inputs = BackboneInputs(
            features=layer_states,
            positions=positions,
            next_tokens=ids.roll(-1),  # wrong at a document's last row, which no block sees
            anchor_tokens=ids[anchors],
            anchor_positions=positions[anchors],
            last_rows=(anchors - 1).clamp(min=0),
            embedding=self.target.embedding_weight,
            attend=attention_for(self.draft.architecture, inputs.blocks, positions, flex=self.flex.enabled),
        )
        return self.draft(backbone_inputs, inputs.blocks.previous)

    def parameter_groups(self) -> list[ParameterGroup]:
        backbone = {weight for part in (self.draft.fc, *self.draft.decoder_layers()) for weight in part.parameters()}
        matrices, vectors = super().parameter_groups()

        def head_scale(_: Step) -> float:
            return self.config.head_lr_scale

        return [
            ParameterGroup([weight for weight in matrices.parameters if weight in backbone]),
            ParameterGroup([weight for weight in matrices.parameters if weight not in backbone], lr_scale=head_scale),
            dataclasses.replace(vectors, lr_scale=head_scale),
        ]

    def shard_units(self) -> list[nn.Module]:
        return self.draft.shard_units()

    def fast_paths(self) -> list[FastPath]:
        return [*self.target.fast_paths(), self.fused_head, *[self.flex] * (self.config.attention != "sdpa")]

    def bf16_modules(self) -> list[nn.Module]:
        return self.draft.shard_units()

    def compile_parts(self) -> None:
        self.target.compile()
        for layer in self.draft.decoder_layers():  # the number of slots differs in every batch
            layer.get_submodule("mlp").compile(dynamic=True)

    @forward_method
    def evaluate(self, step: Step) -> Findings:
        return Findings() if self.decoding is None else self.decoding.run(self.draft)

    def conclude(self, weights: Mapping[str, Tensor], step: Step, evaluation: Mapping[str, float]) -> Findings:
        return Findings() if self.decoding is None else self.decoding.summary(evaluation)

    def export(self, weights: Mapping[str, Tensor], folder: Path) -> None:
        own = weights_under("draft.", weights)
        save_draft(folder, self.draft.architecture, own, self.config.num_anchors, self.target.name, self._served_dtype)

    def _new_head(self) -> VocabularyHead:
        config = self.config
        return VocabularyHead(self.target.head, self.draft.tokens, config.chunk_size, self.fused_head, config.row_loss)

    def _draft_flops(self, blocks: Blocks, anchors: int) -> float:
        """The draft's layers, forward and backward, and the products with the frozen output matrix."""
        layers = 6 * self._layer_weights * anchors * self.draft.architecture.block_size
        whole_teacher = self.target.output_weight.numel() * self.draft.needs_teacher
        teacher = (
            2 * len(blocks.slots.sources) * (whole_teacher if self.head.row_loss == "ce" else self.head.weight.numel())
        )
        return layers + teacher + 4 * len(blocks.slots.indices) * self.head.weight.numel()

"""The loss that all draft methods share: anchors, target features and backbone. Each method adds an objective."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from harness.data.batch import TextBatch
from harness.distributed.device import FastPath
from harness.distributed.parallel import forward_method
from harness.distributed.tensors import LazyWeights
from harness.engine.loss import Loss, Output, ParameterGroup, Prepared, Step
from harness.engine.observer import Findings
from harness.losses.draft.architecture import DraftHyperparameters
from harness.losses.draft.attention import attention_for
from harness.losses.draft.blocks import Blocks, adjacent_targets, build_blocks, sample_anchors, slot_mean
from harness.losses.draft.decoding.evaluation import DecodeEvaluation
from harness.losses.draft.files import save_draft
from harness.losses.draft.model import DraftModel
from harness.losses.draft.probes import HeadInputs, attention_path, head_path
from harness.losses.draft.target import Features, Target
from harness.losses.draft.vocabulary import VocabularyHead


@dataclass(frozen=True)
class DraftInputs:
    batch: TextBatch
    blocks: Blocks
    indices: list[int]  # of the examples, on the host; none for a filler
    step: Step


class Objective:
    """What differs between draft methods in training."""

    terms: ClassVar[tuple[str, ...]] = ("tokens",)
    stop_at_non_target: ClassVar[bool] = False  # whether the first non-target label ends the supervision of its block
    needs_teacher: ClassVar[bool] = False  # whether it reads the target's last hidden state
    eligible = staticmethod(adjacent_targets)

    def denominator(self, batch: TextBatch, blocks: Blocks) -> float:
        return float(blocks.slots.weights.sum(dtype=torch.float64))

    def probe_head(self, head: VocabularyHead, given: HeadInputs) -> Sequence[Tensor]:
        """Calls the head as this method does. Returns the loss first, and then any scores."""
        return [head.slot_ce(given.hidden, given.slots)[0]]

    def __call__(self, loss: "DraftLoss", hidden: Tensor, inputs: DraftInputs, features: Features) -> Output:
        """`hidden` is [blocks, block size, hidden]."""
        raise NotImplementedError


class DraftLoss(Loss[TextBatch, DraftInputs]):
    def __init__(
        self,
        draft: DraftModel,
        target: Target,
        objective: Objective,
        config: DraftHyperparameters,
        final_decode: DecodeEvaluation | None = None,
        own_rows: dict[str, Tensor] | None = None,  # of a draft on the meta device
        served_dtype: torch.dtype = torch.float32,  # what its export tells a loader to compute in
    ) -> None:
        super().__init__()
        self.draft, self.target, self.objective = draft, target, objective
        self.fused_head = head_path(draft.architecture, objective.probe_head)
        self.head = VocabularyHead(target.head, draft.tokens, config.chunk_size, self.fused_head)
        self.flex = attention_path(draft.architecture)
        self.flex.enabled = config.attention == "flex"  # even with train.fast_paths=false
        self.config, self.final_decode, self._own_rows = config, final_decode, own_rows or {}
        self._served_dtype = served_dtype
        self._layer_weights = sum(parameter.numel() for parameter in draft.layers.parameters())

    def initial_rows(self, name: str, rows: slice) -> Tensor:
        return self._own_rows.pop(name.removeprefix("draft."))

    def prepare_batch(self, batch: TextBatch, step: Step) -> Prepared[DraftInputs]:
        self.target.prefetch(batch, training=step.training)
        anchors = sample_anchors(batch, step, self.config.num_anchors, self.objective.eligible)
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
            stop_at_non_target=self.objective.stop_at_non_target,
            gamma=self.config.gamma,
        )
        draft_flops = self._draft_flops(blocks, sum(map(len, anchors)))
        return Prepared(
            DraftInputs(batch, blocks, [] if batch.is_filler else batch.index.tolist(), step),
            denominators=dict.fromkeys(self.objective.terms, self.objective.denominator(batch, blocks)),
            is_empty=len(blocks.slots.indices) == 0,
            flops=draft_flops + self.target.forward_flops(batch),
            work=draft_flops + self.target.forward_flops(batch, with_padding=True),
        )

    def forward(self, inputs: DraftInputs) -> Output:
        features = self.target.features(inputs.batch, inputs.indices, training=inputs.step.training)
        terms, metrics = self.objective(self, self.slot_states(inputs, features.layer_states), inputs, features)
        if self.head.tokens is not None:
            metrics = {**metrics, "vocab_coverage": slot_mean(self.head.draft_ids(inputs.blocks.slots.labels) >= 0)}
        return Output(terms, metrics)

    def slot_states(self, inputs: DraftInputs, layer_states: Tensor) -> Tensor:
        ids, positions = inputs.batch.input_ids.flatten(), inputs.batch.position_ids.flatten()
        anchors, embedding = inputs.blocks.anchors, self.target.embedding_weight
        attend = attention_for(inputs.blocks, positions, flex=self.flex.enabled)
        return self.draft(layer_states, positions, ids[anchors], positions[anchors], embedding, attend)

    def parameter_groups(self) -> list[ParameterGroup]:
        backbone = {weight for part in (self.draft.fc, self.draft.layers) for weight in part.parameters()}
        matrices, vectors = super().parameter_groups()

        def head_scale(_: Step) -> float:
            return self.config.head_lr_scale

        return [
            ParameterGroup([weight for weight in matrices.parameters if weight in backbone]),
            ParameterGroup([weight for weight in matrices.parameters if weight not in backbone], lr_scale=head_scale),
            dataclasses.replace(vectors, lr_scale=head_scale),
        ]

    def shard_units(self) -> list[nn.Module]:
        return list(self.draft.layers)

    def fast_paths(self) -> list[FastPath]:
        return [self.target.model.varlen, self.fused_head, *[self.flex] * (self.config.attention != "sdpa")]

    def bf16_modules(self) -> list[nn.Module]:
        return list(self.draft.layers)

    def compile_parts(self) -> None:
        self.target.model.wrap_layers(compiled=True)
        for layer in self.draft.layers:  # the number of slots differs in every batch
            layer.get_submodule("mlp").compile(dynamic=True)

    @forward_method
    def evaluate(self, step: Step) -> Findings:
        if self.final_decode is None or step.number < step.total:
            return Findings()
        return self.final_decode.run(self.draft, self.target.model, step.world)

    def conclude(self, weights: Mapping[str, Tensor], step: Step, evaluation: Mapping[str, float]) -> Findings:
        return Findings() if self.final_decode is None else self.final_decode.summary(evaluation)

    def export(self, weights: Mapping[str, Tensor], folder: Path) -> None:
        own = LazyWeights((name.removeprefix("draft.") for name in weights), lambda name: weights[f"draft.{name}"])
        save_draft(
            folder, self.draft.architecture, own, self.config.num_anchors, self.target.model.name, self._served_dtype
        )

    def _draft_flops(self, blocks: Blocks, anchors: int) -> float:
        """The draft's layers, forward and backward, and the products with the frozen output matrix."""
        layers = 6 * self._layer_weights * anchors * self.draft.architecture.block_size
        teacher = 2 * len(blocks.slots.sources) * self.target.output_weight.numel() * self.objective.needs_teacher
        return layers + teacher + 4 * len(blocks.slots.indices) * self.head.weight.numel()

"""Focal loss for a language model: easy tokens count for less. Try it with

harness verify --config-dir examples/own/conf loss=focal model=tiny
"""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

from harness.api import BuildContext, LanguageModel, Loss, Output, Prepared, Ratio, Step, TextBatch


class FocalLoss(Loss[TextBatch, tuple[TextBatch, torch.Tensor]]):
    def __init__(self, context: BuildContext, gamma: float, keep: float = 1.0) -> None:
        super().__init__()
        self.gamma, self.keep = gamma, keep
        self.model = LanguageModel.load(context.source, torch.float32, context.world.device, packs=context.packs)
        self.tokenizer = context.prepare_export(self.model.model)

    def prepare_batch(self, batch: TextBatch, step: Step) -> Prepared[tuple[TextBatch, torch.Tensor]]:
        """On the host, before any gradient: choose the targets, and say how many there are."""
        chosen = batch.predicted.flatten()
        for index, span in zip(batch.index.tolist(), batch.spans, strict=True):
            draws = step.rng(index, "keep").random(span.length)  # the same on whichever rank has this example
            chosen[span.where] &= torch.from_numpy(draws < self.keep)
        positions = chosen.nonzero()[:, 0]
        return Prepared((batch, positions), denominators={"focal": len(positions)})

    def forward(self, inputs: tuple[TextBatch, torch.Tensor]) -> Output:
        """Sums, never means: the engine divides by the whole step's denominator. With no targets, they are 0."""
        batch, positions = inputs
        logits = self.model(batch)[positions - 1] @ self.model.output_weight.T
        ce = cross_entropy(logits.float(), batch.input_ids.flatten()[positions], reduction="none")
        focal = (1 - (-ce).exp()).pow(self.gamma) * ce
        return Output({"focal": focal.sum()}, {"cross_entropy": Ratio(ce.sum(), len(positions))})

    def shard_units(self) -> list[torch.nn.Module]:
        return self.model.layers

    def export(self, weights: Mapping[str, torch.Tensor], folder: Path) -> None:
        """A folder that transformers loads. The model's own weights are under "model.model."."""
        own = {name.removeprefix("model.model."): weight for name, weight in weights.items()}
        self.model.model.save_pretrained(folder, state_dict=own)
        self.tokenizer.save_pretrained(folder)

"""Focal loss for a language model: easy tokens count for less. Try it with

harness verify --config-dir examples/own/conf loss=focal model=tiny
"""

import torch
from torch.nn.functional import cross_entropy

from harness.api import BuildContext, Loss, Output, Prepared, Ratio, Step, TextBatch


class FocalLoss(Loss[TextBatch, tuple[TextBatch, torch.Tensor]]):
    def __init__(self, context: BuildContext, gamma: float, keep: float = 1.0) -> None:
        super().__init__()
        self.gamma, self.keep = gamma, keep
        self.model = context.trainable_model()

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
        logits = self.model.logits(self.model(batch)[positions - 1])
        ce = cross_entropy(logits.float(), batch.input_ids.flatten()[positions], reduction="none")
        focal = (1 - (-ce).exp()).pow(self.gamma) * ce
        return Output({"focal": focal.sum()}, {"cross_entropy": Ratio(ce.sum(), len(positions))})

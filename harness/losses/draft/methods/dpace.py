"""D-PACE: DFlash, with each slot weighted by its contribution to the expected accepted length."""

import torch

from harness.data.batch import TextBatch
from harness.engine.loss import Output
from harness.losses.draft.architecture import Architecture
from harness.losses.draft.batch import DraftBatch
from harness.losses.draft.blocks import Blocks
from harness.losses.draft.model import BlockDraft


class DPace(BlockDraft):
    def __init__(self, architecture: Architecture, alpha: float, weighting: str) -> None:
        super().__init__(architecture)
        self.alpha, self.weighting = alpha, weighting

    def denominator(self, batch: TextBatch, blocks: Blocks) -> float:
        return len(batch.index)

    def objective(self, batch: DraftBatch) -> Output:
        blocks, alpha = batch.blocks, self.alpha
        scored = batch.head.score(batch.at_slots(batch.hidden), batch.teacher, blocks.slots, weights=None)
        label_prob = (-scored.scores.loss).exp() * (batch.labels >= 0)
        accept_probs = torch.where(blocks.supervised, blocks.spread((1 - alpha) * label_prob + alpha), 1.0)
        reached = accept_probs.cumprod(dim=1)
        remaining = (reached * blocks.supervised).flip(1).cumsum(dim=1).flip(1)
        weights = {
            "full": remaining,
            "cumulative": reached,
            "continuation": remaining / reached.clamp(min=torch.finfo(reached.dtype).tiny),
        }[self.weighting]
        return Output({"tokens": (batch.at_slots(weights) * scored.loss).sum()}, batch.metrics(scored))

"""DFlash and D-PACE: the backbone alone, trained by cross-entropy. They differ in how slots are weighted."""

import torch
from torch import Tensor

from harness.data.batch import TextBatch
from harness.engine.loss import Output
from harness.losses.draft.blocks import Blocks
from harness.losses.draft.config import DFlashConfig, DPaceConfig
from harness.losses.draft.loss import DraftInputs, DraftLoss
from harness.losses.draft.metrics import token_metrics
from harness.losses.draft.target import Features


class DFlashLoss(DraftLoss[DFlashConfig]):
    def objective(self, hidden: Tensor, inputs: DraftInputs, features: Features) -> Output:
        blocks = inputs.blocks
        ce, scores = self.head.slot_ce(blocks.at_slots(hidden), blocks.slots)
        return Output({"tokens": (blocks.slots.weights * ce).sum()}, token_metrics(scores, blocks))


class DPaceLoss(DraftLoss[DPaceConfig]):
    """A slot weighs what it adds to the expected accepted length, by the draft's own confidence."""

    def denominator(self, batch: TextBatch, blocks: Blocks) -> float:
        return len(batch.index)

    def objective(self, hidden: Tensor, inputs: DraftInputs, features: Features) -> Output:
        blocks, alpha = inputs.blocks, self.settings.dpace_alpha
        ce, scores = self.head.slot_ce(blocks.at_slots(hidden), blocks.slots)
        label_prob = (-scores.ce).exp() * (self.head.draft_ids(blocks.slots.labels) >= 0)
        chances = torch.where(blocks.supervised, blocks.spread((1 - alpha) * label_prob + alpha), 1.0)
        reached = chances.cumprod(dim=1)
        at_stake = (reached * blocks.supervised).flip(1).cumsum(dim=1).flip(1)
        weights = {
            "full": at_stake,
            "cumulative": reached,
            "continuation": at_stake / reached.clamp(min=torch.finfo(reached.dtype).tiny),
        }[self.settings.dpace_weighting]
        return Output({"tokens": (blocks.at_slots(weights) * ce).sum()}, token_metrics(scores, blocks))

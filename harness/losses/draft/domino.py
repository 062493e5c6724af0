"""Domino: a GRU reads the tokens drawn so far in the block and corrects the backbone's logits."""

import math

from torch import Tensor

from harness.engine.loss import Output, Step
from harness.losses.draft.config import DominoConfig
from harness.losses.draft.loss import DraftInputs, DraftLoss
from harness.losses.draft.metrics import token_metrics
from harness.losses.draft.target import Features
from harness.losses.draft.vocabulary import Correction


class DominoLoss(DraftLoss[DominoConfig]):
    def base_share(self, step: Step) -> float:
        """The weight of the backbone's own loss. It is 0 in evaluation, so that held-out losses compare."""
        if not step.training:
            return 0.0
        fade_steps = max(1, math.floor(self.settings.lambda_base_decay * step.total))
        return self.settings.lambda_base * (1 - min(1, (step.number - 1) / fade_steps))

    def objective(self, hidden: Tensor, inputs: DraftInputs, features: Features) -> Output:
        blocks = inputs.blocks
        corrections = self.draft.gru_features(hidden, self.target.embedding_weight[blocks.previous])
        correction = Correction(blocks.at_slots(corrections), self.draft.correction_weight)
        total, final, base = self.head.mixed_ce(
            blocks.at_slots(hidden), correction, blocks.slots, self.base_share(inputs.step)
        )
        base_metrics = {f"base_{name}": ratio for name, ratio in token_metrics(base, blocks).items()}
        return Output({"tokens": total}, {**token_metrics(final, blocks), **base_metrics})

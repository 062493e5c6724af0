"""The objective of each draft method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from harness.data.batch import TextBatch
from harness.engine.loss import Output, Step
from harness.losses.draft.blocks import (
    Blocks,
    estimated_length,
    position_means,
    slot_mean,
    token_metrics,
    weighted_mean,
)
from harness.losses.draft.loss import DraftInputs, DraftLoss, Objective
from harness.losses.draft.probes import HeadInputs
from harness.losses.draft.target import Features
from harness.losses.draft.vocabulary import Correction, VocabularyHead


class DFlashObjective(Objective):
    """Cross-entropy of the backbone alone."""

    def __call__(self, loss: DraftLoss, hidden: Tensor, inputs: DraftInputs, features: Features) -> Output:
        blocks = inputs.blocks
        ce, scores = loss.head.slot_ce(blocks.at_slots(hidden), blocks.slots)
        return Output({"tokens": (blocks.slots.weights * ce).sum()}, token_metrics(scores, blocks))


@dataclass(frozen=True)
class DPaceObjective(Objective):
    """DFlash, with each slot weighted by its contribution to the expected accepted length."""

    alpha: float
    weighting: str

    def denominator(self, batch: TextBatch, blocks: Blocks) -> float:
        return len(batch.index)

    def __call__(self, loss: DraftLoss, hidden: Tensor, inputs: DraftInputs, features: Features) -> Output:
        blocks, alpha = inputs.blocks, self.alpha
        ce, scores = loss.head.slot_ce(blocks.at_slots(hidden), blocks.slots)
        label_prob = (-scores.loss).exp() * (loss.head.draft_ids(blocks.slots.labels) >= 0)
        accept_probs = torch.where(blocks.supervised, blocks.spread((1 - alpha) * label_prob + alpha), 1.0)
        reached = accept_probs.cumprod(dim=1)
        remaining = (reached * blocks.supervised).flip(1).cumsum(dim=1).flip(1)
        weights = {
            "full": remaining,
            "cumulative": reached,
            "continuation": remaining / reached.clamp(min=torch.finfo(reached.dtype).tiny),
        }[self.weighting]
        return Output({"tokens": (blocks.at_slots(weights) * ce).sum()}, token_metrics(scores, blocks))


@dataclass(frozen=True)
class DominoObjective(Objective):
    """A GRU reads the tokens sampled so far in the block and corrects the backbone's logits."""

    lambda_base: float
    lambda_base_decay: float

    def probe_head(self, head: VocabularyHead, given: HeadInputs) -> Sequence[Tensor]:
        total, final, base = head.mixed_ce(given.hidden, given.correction, given.slots, base_share=0.25)
        return total, final.loss, base.loss

    def base_share(self, step: Step) -> float:
        """The weight of the backbone's own loss. It is 0 in evaluation, so that held-out losses are comparable."""
        if not step.training:
            return 0.0
        fade_steps = max(1, math.floor(self.lambda_base_decay * step.total))
        return self.lambda_base * (1 - min(1, (step.number - 1) / fade_steps))

    def __call__(self, loss: DraftLoss, hidden: Tensor, inputs: DraftInputs, features: Features) -> Output:
        blocks = inputs.blocks
        corrections = loss.draft.gru_features(hidden, loss.target.embedding_weight[blocks.previous])
        correction = Correction(blocks.at_slots(corrections), loss.draft.correction_weight)
        total, final, base = loss.head.mixed_ce(
            blocks.at_slots(hidden), correction, blocks.slots, self.base_share(inputs.step)
        )
        base_metrics = {f"base_{name}": ratio for name, ratio in token_metrics(base, blocks).items()}
        return Output({"tokens": total}, {**token_metrics(final, blocks), **base_metrics})


@dataclass(frozen=True)
class DSparkObjective(Objective):
    """A Markov head on the backbone, trained to match the target's distribution and to predict its own acceptance."""

    ce_weight: float
    l1_weight: float
    confidence_weight: float

    terms = ("tokens", "confidence")
    stop_at_non_target = True
    needs_teacher = True

    def probe_head(self, head: VocabularyHead, given: HeadInputs) -> Sequence[Tensor]:
        total, scores, teacher = head.distil(given.hidden, given.correction, given.teacher, given.slots, 0.5, 0.5)
        return total, scores.loss, teacher.loss, teacher.top_prob

    def __call__(self, loss: DraftLoss, hidden: Tensor, inputs: DraftInputs, features: Features) -> Output:
        blocks, slots = inputs.blocks, inputs.blocks.slots
        markov = loss.draft.markov_head
        if markov.kind == "vanilla" and loss.head.pools_sources:  # its correction depends on the source alone
            previous = markov.markov_w1(inputs.batch.input_ids.flatten()[slots.sources])
            correction = Correction(previous, markov.markov_w2.weight, per_source=True)
            slot_previous = previous.index_select(0, slots.source_of)
        else:
            previous = markov.markov_w1(blocks.previous)
            correction = Correction(blocks.at_slots(markov(hidden, previous)), markov.markov_w2.weight)
            slot_previous = blocks.at_slots(previous)

        slot_hidden = blocks.at_slots(hidden)
        tokens, scores, teacher = loss.head.distil(
            slot_hidden, correction, features.last[slots.sources], slots, self.ce_weight, self.l1_weight
        )

        acceptance = (1 - teacher.loss / 2).clamp(0, 1)
        confidence_logits = loss.draft.confidence_head(slot_hidden, slot_previous)
        bce = binary_cross_entropy_with_logits(confidence_logits, acceptance, reduction="none")
        confidence = weighted_mean(bce, blocks)

        return Output(
            terms={"tokens": tokens, "confidence": self.confidence_weight * confidence.numerator},
            metrics={
                **token_metrics(scores, blocks),
                "l1": weighted_mean(teacher.loss, blocks),
                "confidence": confidence,
                "confidence_abs_error": weighted_mean((confidence_logits.sigmoid() - acceptance).abs(), blocks),
                "tau_expected": estimated_length(acceptance, blocks),
                "accept_position": position_means(acceptance, blocks),
                "teacher_agreement": slot_mean(scores.prediction == teacher.prediction),
                "teacher_top1_prob": slot_mean(teacher.top_prob),
                "draft_top1_prob": slot_mean(scores.top_prob),
            },
        )

"""DSpark: a Markov head on the backbone, trained to match the target's law and to predict its own acceptance."""

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from harness.engine.loss import Output
from harness.losses.draft.config import DSparkConfig
from harness.losses.draft.loss import DraftInputs, DraftLoss
from harness.losses.draft.metrics import (
    accepted_length,
    position_means,
    slot_mean,
    token_metrics,
    weighted_mean,
)
from harness.losses.draft.target import Features
from harness.losses.draft.vocabulary import Correction


class DSparkLoss(DraftLoss[DSparkConfig]):
    terms = ("tokens", "confidence")
    stop_at_hole = True
    needs_teacher = True

    def objective(self, hidden: Tensor, inputs: DraftInputs, features: Features) -> Output:
        settings, blocks, slots = self.settings, inputs.blocks, inputs.blocks.slots
        markov = self.draft.markov_head
        if markov.kind == "vanilla":  # its correction depends on the source alone, so slots share it
            previous = markov.markov_w1(inputs.batch.input_ids.flatten()[slots.sources])
            correction = Correction(previous, markov.markov_w2.weight, per_source=True)
            slot_previous = previous.index_select(0, slots.source_of)
        else:
            previous = markov.markov_w1(blocks.previous)
            correction = Correction(blocks.at_slots(markov(hidden, previous)), markov.markov_w2.weight)
            slot_previous = blocks.at_slots(previous)

        slot_hidden = blocks.at_slots(hidden)
        tokens, scores, teacher = self.head.distil(
            slot_hidden, correction, features.last[slots.sources], slots, settings.ce_weight, settings.l1_weight
        )

        acceptance = (1 - teacher.l1 / 2).clamp(0, 1)
        confidence_logits = self.draft.confidence_head(slot_hidden, slot_previous)
        bce = binary_cross_entropy_with_logits(confidence_logits, acceptance, reduction="none")
        confidence = weighted_mean(bce, blocks)

        return Output(
            terms={"tokens": tokens, "confidence": settings.confidence_weight * confidence.numerator},
            metrics={
                **token_metrics(scores, blocks),
                "l1": weighted_mean(teacher.l1, blocks),
                "confidence": confidence,
                "confidence_abs_error": weighted_mean((confidence_logits.sigmoid() - acceptance).abs(), blocks),
                "tau_expected": accepted_length(acceptance, blocks),
                "accept_position": position_means(acceptance, blocks),
                "teacher_agreement": slot_mean(scores.guess == teacher.guess),
                "teacher_top1_prob": slot_mean(teacher.top_prob),
                "draft_top1_prob": slot_mean(scores.top_prob),
            },
        )

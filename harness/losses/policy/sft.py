"""Supervised fine-tuning: the mean cross-entropy over all targets of a step."""

from harness.data.batch import TextBatch
from harness.engine.loss import Output, Prepared, Ratio, Step
from harness.losses.policy.base import PolicyLoss, TargetTokens
from harness.losses.policy.head import summed_cross_entropy


class SftLoss(PolicyLoss[TargetTokens]):
    def prepare_batch(self, batch: TextBatch, step: Step) -> Prepared[TargetTokens]:
        targets = TargetTokens.of(batch)
        return self.with_flops(targets, targets, {"tokens": len(targets.labels)})

    def forward(self, inputs: TargetTokens) -> Output:
        total, scores = summed_cross_entropy(
            *self.policy.head_inputs(inputs), self.chunk_size, fused=self.fused_head.enabled
        )
        return Output({"tokens": total}, {"accuracy": Ratio(scores.correct.sum(), len(inputs.labels))})

"""Supervised fine-tuning: the mean cross-entropy over all targets of a step."""

from harness.data.batch import TextBatch
from harness.engine.loss import Output, Prepared, Ratio, Step
from harness.losses.policy.base import PolicyInputs, PolicyLoss, TargetTokens
from harness.losses.policy.head import summed_cross_entropy


class SftLoss(PolicyLoss[TargetTokens]):
    def prepare_batch(self, batch: TextBatch, step: Step) -> Prepared[PolicyInputs[TargetTokens]]:
        targets = TargetTokens.of(batch)
        return self.prepared(targets, targets, {"tokens": len(targets.labels)})

    def score(self, inputs: TargetTokens) -> Output:
        total, scores = summed_cross_entropy(
            *inputs.head_inputs(self.model), self.options.chunk_size, fused=self.fused_head.enabled
        )
        metrics = {"accuracy": Ratio(scores.correct.sum(), len(inputs.labels))}
        if self.balance:  # the loss is then more than this
            metrics["cross_entropy"] = Ratio(total, len(inputs.labels))
        return Output({"tokens": total}, metrics)

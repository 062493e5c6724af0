"""Supervised fine-tuning: the mean cross-entropy over all targets of a step."""

from harness.data.batch import TextBatch
from harness.engine.loss import Output, Prepared, Ratio, Step
from harness.losses.policy.config import SftConfig
from harness.losses.policy.head import summed_cross_entropy
from harness.losses.policy.policy import PolicyLoss, Targets


class SftLoss(PolicyLoss[SftConfig, Targets]):
    def prepare_batch(self, batch: TextBatch, step: Step) -> Prepared[Targets]:
        targets = Targets.of(batch)
        return self.costed(targets, targets, {"tokens": len(targets.labels)})

    def forward(self, inputs: Targets) -> Output:
        total, scores = summed_cross_entropy(*self.policy.head_inputs(inputs), self.settings.chunk_size)
        return Output({"tokens": total}, {"accuracy": Ratio(scores.correct.sum(), len(inputs.labels))})

"""Knowledge distillation: the model learns a larger one's distribution at each target. Try it with

scripts/run --config-dir examples/own/conf loss=distil
"""

import torch
from torch.nn.functional import kl_div, nll_loss

from harness.api import BuildContext, Loss, Output, Prepared, Ratio, Step, TextBatch

Inputs = tuple[TextBatch, torch.Tensor]


class DistilLoss(Loss[TextBatch, Inputs]):
    may_change_on_resume = ("shard_teacher", "teacher")  # the teacher may move; its contents are compared
    path_keys = ("teacher",)

    def __init__(
        self, context: BuildContext, teacher: str, temperature: float = 1.0, shard_teacher: bool = False
    ) -> None:
        super().__init__()
        self.temperature = temperature
        self.teacher = context.frozen_model(teacher, sharded=shard_teacher, key="loss.teacher")
        self.student = context.trainable_model()
        self.tokens = len(context.source.tokenizer)  # each model may pad its vocabulary to another size

    def prepare_batch(self, batch: TextBatch, step: Step) -> Prepared[Inputs]:
        sources = batch.predicted.flatten().nonzero()[:, 0] - 1
        return Prepared((batch, sources), denominators={"kl": len(sources)})

    def forward(self, inputs: Inputs) -> Output:
        batch, sources = inputs
        ours = self.student.logits(self.student(batch)[sources])[:, : self.tokens].float()
        theirs = self.teacher.logits(batch, sources)[:, : self.tokens].float()
        log_q, log_p = ((logits / self.temperature).log_softmax(dim=1) for logits in (ours, theirs))
        kl = kl_div(log_q, log_p, log_target=True, reduction="sum")
        ce = nll_loss(ours.detach().log_softmax(dim=1), batch.input_ids.flatten()[sources + 1], reduction="sum")
        # The square keeps the gradient's size the same at any temperature.
        return Output({"kl": self.temperature**2 * kl}, {"cross_entropy": Ratio(ce, len(sources))})

"""What SFT and DPO share: a trainable language model, scored on its target positions only."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from harness.data.batch import TextBatch
from harness.distributed.parallel import forward_method
from harness.engine.loss import Loss, Output, Prepared, Step
from harness.engine.observer import Findings
from harness.errors import UserError
from harness.losses.policy.balance import ExpertBalance
from harness.losses.policy.head import fused_head_path
from harness.losses.policy.samples import SampleWriter
from harness.models.head import OutputHead
from harness.models.language_model import LanguageModel
from harness.models.trainable import TrainableModel

Inputs = TypeVar("Inputs")


@dataclass(frozen=True)
class TargetTokens:
    """A batch's target positions. They are found on the host, so that selecting them needs no host sync."""

    batch: TextBatch
    sources: Tensor  # [targets]: the position, in the flattened batch, that predicts each
    labels: Tensor  # [targets]
    document_of: Tensor  # [targets]
    counts: Tensor  # [documents]

    @classmethod
    def of(cls, batch: TextBatch) -> "TargetTokens":
        positions = batch.predicted.flatten().nonzero()[:, 0]
        document_of = torch.searchsorted(torch.tensor([span.start for span in batch.spans]), positions, right=True) - 1
        counts = torch.bincount(document_of, minlength=len(batch.spans))
        return cls(batch, positions - 1, batch.input_ids.flatten()[positions], document_of, counts)

    def head_inputs(self, model: LanguageModel) -> tuple[Tensor, OutputHead, Tensor]:
        """Runs the model. Returns hidden states, the output layer and labels."""
        return model(self.batch).index_select(0, self.sources), model.head, self.labels

    def per_document(self, values: Tensor) -> Tensor:
        """[targets] -> the sum of each document, [documents]"""
        return values.new_zeros(len(self.counts)).index_add(0, self.document_of, values)


@dataclass(frozen=True)
class PolicyOptions:
    """The keys under `loss` that SFT and DPO share."""

    activation_checkpointing: bool = False
    chunk_size: int | None = None
    balance_weight: float | None = None


class PolicyInputs(NamedTuple, Generic[Inputs]):
    own: Inputs
    uses: Tensor | None  # for a mixture of experts, `TextBatch.uses`


class PolicyLoss(Loss[TextBatch, PolicyInputs[Inputs]]):
    """A subclass gives `prepare_batch`, through `prepared`, and `score`."""

    def __init__(self, model: TrainableModel, options: PolicyOptions, *, collision: bool = False) -> None:
        super().__init__()
        self.model, self.options = model, options
        self.samples: SampleWriter | None = None
        self.fused_head = fused_head_path(model.config.vocab_size, model.cap, collision=collision)
        self.balance = ExpertBalance(model, model.routers, options.balance_weight) if model.routers else None
        if options.balance_weight and not self.balance:
            raise UserError(f"loss.balance_weight has no effect, as {model.name} routes no tokens to experts. Drop it.")
        if options.activation_checkpointing:
            model.wrap_layers(checkpointed=True)

    def start(self) -> None:
        if self.balance and self.balance.weight and self.options.balance_weight is None:
            self.model.check_balance_loss()

    def prepare(self, batches: Sequence[TextBatch], step: Step) -> Sequence[Prepared[PolicyInputs[Inputs]]]:
        if self.balance:
            self.balance.begin_step(batches, step)
        return super().prepare(batches, step)

    def prepared(
        self, inputs: Inputs, targets: TargetTokens, denominators: Mapping[str, float]
    ) -> Prepared[PolicyInputs[Inputs]]:
        """Backward costs twice the forward pass, or once for frozen weights. The head runs only on targets."""
        config, batch, passes = self.model.config, targets.batch, 2 if self.model.adapter else 3
        head = 2 * len(targets.labels) * config.vocab_size * config.hidden_size
        real, padded = self.model.forward_flops(batch), self.model.forward_flops(batch, with_padding=True)
        return Prepared(
            PolicyInputs(inputs, batch.uses() if self.balance else None),
            {**denominators, **(self.balance.denominators(batch) if self.balance else {})},
            is_empty=not any(denominators.values()),
            flops=passes * (real + head),
            work=passes * (padded + head),
        )

    def forward(self, inputs: PolicyInputs[Inputs]) -> Output:
        if self.balance is None or inputs.uses is None:
            return self.score(inputs.own)
        with self.balance.routers.recording() as layers:
            output = self.score(inputs.own)
        return self.balance.add_to(output, layers, inputs.uses)

    def score(self, inputs: Inputs) -> Output:
        raise NotImplementedError

    def evaluate(self, step: Step) -> Findings:
        findings = self.balance.evaluate(step) if self.balance else Findings()
        if self.samples:
            findings.include(self.write_samples(self.samples, step.number), "")
        return findings

    @forward_method
    def write_samples(self, samples: SampleWriter, step: int) -> Findings:
        return samples.write(step)

    def compile_parts(self) -> None:
        self.model.wrap_layers(checkpointed=self.options.activation_checkpointing, compiled=True)

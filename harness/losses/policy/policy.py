"""What SFT and DPO share: a trainable language model, scored on its target positions only."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from harness.data.batch import TextBatch
from harness.engine.loss import Loss, Prepared
from harness.losses.config import Workshop
from harness.losses.policy.config import PolicyConfig
from harness.models.language_model import LanguageModel

Settings = TypeVar("Settings", bound=PolicyConfig)
Inputs = TypeVar("Inputs")


@dataclass(frozen=True)
class Targets:
    """Found on the host, so that selecting them never waits for the device."""

    batch: TextBatch
    sources: Tensor  # [targets]: the position, in the flattened batch, that predicts each
    labels: Tensor  # [targets]
    document_of: Tensor  # [targets]
    counts: Tensor  # [documents]

    @classmethod
    def of(cls, batch: TextBatch) -> "Targets":
        places = batch.predicted.flatten().nonzero()[:, 0]
        document_of = torch.searchsorted(torch.tensor([span.start for span in batch.spans]), places, right=True) - 1
        counts = torch.bincount(document_of, minlength=len(batch.spans))
        return cls(batch, places - 1, batch.input_ids.flatten()[places], document_of, counts)

    def per_document(self, values: Tensor) -> Tensor:
        """[targets] -> the sum of each document, [documents]"""
        return values.new_zeros(len(self.counts)).index_add(0, self.document_of, values)


class Policy(NamedTuple):
    model: LanguageModel
    tokenizer: Any

    @classmethod
    def load(cls, workshop: Workshop) -> "Policy":
        model = LanguageModel.load(workshop.source, torch.float32, workshop.world.device, packs=workshop.packs)
        return cls(model, workshop.source.tokenizer)

    def head_inputs(self, targets: Targets) -> tuple[Tensor, Tensor, Tensor]:
        """Hidden states, output matrix and labels."""
        return self.model(targets.batch).index_select(0, targets.sources), self.model.output_weight, targets.labels


class PolicyLoss(Loss[TextBatch, Inputs], Generic[Settings, Inputs]):
    def __init__(self, settings: Settings, policy: Policy) -> None:
        super().__init__()
        self.settings = settings
        self.policy = policy
        self.model = policy.model  # registers the parameters
        if settings.activation_checkpointing:
            self.model.wrap_layers(checkpointed=True)

    def costed(self, inputs: Inputs, targets: Targets, denominators: Mapping[str, float]) -> Prepared[Inputs]:
        """Backward costs twice the forward pass. The head counts only where it runs: on targets."""
        config, batch = self.model.config, targets.batch
        head = 2 * len(targets.labels) * config.vocab_size * config.hidden_size
        real, padded = (
            self.model.forward_flops(each) for each in ([span.length for span in batch.spans], batch.segments)
        )
        return Prepared(inputs, denominators, flops=3 * (real + head), work=3 * (padded + head))

    def shard_units(self) -> list[nn.Module]:
        return self.model.layers

    def compile_parts(self) -> None:
        self.model.wrap_layers(checkpointed=self.settings.activation_checkpointing, compiled=True)

    def export(self, weights: Mapping[str, Tensor], folder: Path) -> None:
        pretrained = self.model.model
        own = {name.removeprefix("model.model."): weight for name, weight in weights.items()}
        distinct = {name: own[name] for name in own if name not in pretrained.all_tied_weights_keys}
        pretrained.save_pretrained(folder, state_dict=distinct)
        self.policy.tokenizer.save_pretrained(folder)

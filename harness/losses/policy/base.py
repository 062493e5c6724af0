"""What SFT and DPO share: a trainable language model, scored on its target positions only."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from harness.data.batch import TextBatch
from harness.distributed.tensors import LazyWeights
from harness.engine.loss import Loss, Prepared
from harness.losses.config import BuildContext
from harness.losses.policy.head import fused_head_path
from harness.models.language_model import LanguageModel
from harness.models.meta_init import WeightFiles, build_sharded, meta_causal_lm
from harness.models.saving import save_by_layer, save_in_parts
from harness.models.source import save_pretrained

Inputs = TypeVar("Inputs")

_PREFIX = "model.model."  # of the transformers model's keys in the loss's `state_dict`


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

    def per_document(self, values: Tensor) -> Tensor:
        """[targets] -> the sum of each document, [documents]"""
        return values.new_zeros(len(self.counts)).index_add(0, self.document_of, values)


class PolicyModel(NamedTuple):
    model: LanguageModel
    tokenizer: Any
    packs: bool = False
    checkpointed: bool = False  # activation checkpointing
    files: WeightFiles | None = None  # of a model whose parameters are still on the meta device
    own_rows: dict[str, Tensor] | None = None  # of such a model, if its files cannot be read by rows

    @classmethod
    def load(cls, context: BuildContext, checkpointed: bool) -> "PolicyModel":
        source, files, rows = context.source, None, dict[str, Tensor]()
        if context.shards:
            files = WeightFiles.of(source, model := meta_causal_lm(source))
        if files is None:  # the embedding and output matrices are read to tie them, and for new tokens
            model, rows = build_sharded(lambda: source.causal_lm(torch.float32), context.shard, source.vocab_sizes)
        tokenizer = context.prepare_export(model)
        # Unless it counts as unmodified, saving refuses what the model came with: a temperature without `do_sample`.
        model.generation_config._original_object_hash = hash(model.generation_config)
        return cls(LanguageModel(model, source.name), tokenizer, context.packs, checkpointed, files, rows or None)

    def head_inputs(self, targets: TargetTokens) -> tuple[Tensor, Tensor, Tensor]:
        """Hidden states, output matrix and labels."""
        return self.model(targets.batch).index_select(0, targets.sources), self.model.output_weight, targets.labels


class PolicyLoss(Loss[TextBatch, Inputs]):
    def __init__(self, policy: PolicyModel, chunk_size: int | None, *, collision: bool = False) -> None:
        super().__init__()
        self.fused_head = fused_head_path(policy.model.config.vocab_size, collision=collision)
        self.chunk_size = chunk_size
        self.policy = policy
        self.model = policy.model  # registers the parameters
        if policy.checkpointed:
            self.model.wrap_layers(checkpointed=True)

    def initial_rows(self, name: str, rows: slice) -> Tensor:
        name, policy = name.removeprefix(_PREFIX), self.policy
        if policy.files is not None:
            return policy.files.rows(name, rows)
        assert policy.own_rows is not None
        return policy.own_rows.pop(name)

    def start(self) -> None:
        with torch.compiler.set_stance("force_eager"):
            self.model.check(packs=self.policy.packs)

    def with_flops(self, inputs: Inputs, targets: TargetTokens, denominators: Mapping[str, float]) -> Prepared[Inputs]:
        """Backward costs twice the forward pass. The head counts only where it runs: on targets."""
        config, batch = self.model.config, targets.batch
        head = 2 * len(targets.labels) * config.vocab_size * config.hidden_size
        real, padded = self.model.forward_flops(batch), self.model.forward_flops(batch, with_padding=True)
        return Prepared(inputs, denominators, flops=3 * (real + head), work=3 * (padded + head))

    def shard_units(self) -> list[nn.Module]:
        return self.model.layers

    def bf16_modules(self) -> list[nn.Module]:
        return [self.model, *self.model.layers]

    def compile_parts(self) -> None:
        self.model.wrap_layers(checkpointed=self.policy.checkpointed, compiled=True)

    def export(self, weights: Mapping[str, Tensor], folder: Path) -> None:
        pretrained = self.model.model
        names = [name.removeprefix(_PREFIX) for name in weights]
        distinct = [name for name in names if name not in pretrained.all_tied_weights_keys]
        own = LazyWeights(distinct, lambda name: weights[_PREFIX + name])
        if self.policy.files is not None:
            save_in_parts(pretrained, own.items(), folder)
        elif self.policy.own_rows is not None:
            save_by_layer(pretrained, own, folder)
        else:
            save_pretrained(pretrained, folder, state_dict=dict(own))
        self.policy.tokenizer.save_pretrained(folder)

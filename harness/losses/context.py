"""`BuildContext`: the data, ranks and models that a loss is built from. Imports no torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.data.config import DataConfig
from harness.errors import UserError
from harness.models.config import AdapterConfig, DtypeName
from harness.models.target_config import TargetConfig

if TYPE_CHECKING:
    import torch

    from harness.data.examples import Splits
    from harness.distributed.tensors import WeightShard
    from harness.distributed.world import World
    from harness.engine.trainer import DataFeed
    from harness.models.frozen import FrozenModel
    from harness.models.loading import InitialRows
    from harness.models.source import ModelSource
    from harness.models.trainable import TrainableModel


@dataclass(frozen=True)
class BuildContext:
    """What a loss is built from."""

    source: ModelSource
    splits: Splits[Any]
    training: DataFeed
    held_out: DataFeed
    steps: int
    dtype: torch.dtype  # of matrix products, and so of frozen models
    cache_root: Path
    world: World
    seed: int
    shards: bool  # whether FSDP will split the loss, so that large weights are best left on the meta device
    trains: bool = True  # false when the loss is built only to export a checkpoint
    eval_sets: dict[str, DataFeed] = field(default_factory=dict)
    shard: WeightShard | None = None  # this rank's part of each weight, if a run `shards`
    adapter: AdapterConfig = field(default_factory=AdapterConfig)
    sharded_models: list[FrozenModel] = field(default_factory=list)  # frozen ones; each makes a pass a collective
    data: DataConfig | None = None  # what `splits` were read with
    target: TargetConfig = field(default_factory=TargetConfig)
    target_shards: int = 1  # into how many parts target=sharded cuts the layers
    only_evaluates: bool = False  # trained weights, which are loaded once the loss is built

    @property
    def packs(self) -> bool:
        return self.training.loader.collator.packs

    def trainable_model(self, export_dtype: DtypeName | None = None) -> TrainableModel:
        """`model.name`, with the run's adapter. Under FSDP no rank reads more than its shard."""
        import torch

        from harness.models.loading import load_for_sharding
        from harness.models.meta_init import meta_causal_lm

        dtype, rows = self.dtype if self.adapter.enabled else torch.float32, None
        if self.shard and self.trains:
            pretrained, rows = load_for_sharding(self.source, dtype, self.shard)
        elif self.shards:
            pretrained = meta_causal_lm(self.source, dtype)
        else:
            pretrained = self.source.causal_lm(dtype)
        return self.as_trainable(pretrained, export_dtype, rows)

    def as_trainable(
        self, pretrained: Any, export_dtype: DtypeName | None = None, rows: InitialRows | None = None
    ) -> TrainableModel:
        import torch

        from harness.models.adapter import Adapter
        from harness.models.trainable import TrainableModel

        is_loaded = not any(weight.is_meta for weight in pretrained.parameters())
        tokenizer, adapter = self.prepare_export(pretrained), None
        if self.adapter.enabled:
            self.source.require_own_vocabulary("with adapter=lora its embeddings are frozen")
            adapter = Adapter(pretrained, self.source, self.adapter, self.seed)
        model = TrainableModel(
            pretrained,
            self.source,
            tokenizer,
            packs=self.packs,
            adapter=adapter,
            export_dtype=export_dtype and getattr(torch, export_dtype),
            initial_rows=rows,
        )
        if is_loaded and not self.shards:
            model.to(self.world.device).check(packs=False)
            model.freeze_unused()
        return model

    def frozen_model(self, name: str | None = None, *, sharded: bool = False, key: str | None = None) -> FrozenModel:
        """A second model, by default `model.name`, on this rank's device and in the run's precision.

        Every rank must call it. `sharded` splits it over the ranks, and `key` is the setting that named it.
        """
        from harness.distributed.tensors import WeightShard
        from harness.models.frozen import FrozenModel

        source, world = self.second_source(name, key) if name else self.source, self.world
        shard = self.shard or WeightShard(world.dp_rank, world.dp_size)
        model = FrozenModel(
            source, self.dtype, world, packs=self.packs, shard=shard if sharded and shard.of > 1 else None
        )
        if model.is_sharded:
            self.sharded_models.append(model)
        return model

    def second_source(self, name: str, key: str | None) -> ModelSource:
        """Of a model that will read the run's batches. It is refused, before any weight is read, if it cannot."""
        from harness.data.collators import SingleCollator
        from harness.models.structure import max_positions, padding_problem

        source = self.source.second_model(name, key)
        longest = min(self.splits.longest, getattr(self.data, "max_length", self.splits.longest))
        if (positions := max_positions(source.config)) and positions < longest:
            raise UserError(
                f"{source.setting} has {positions} positions, and examples have up to {longest} tokens. "
                f"Set data.max_length={positions}, or choose another model."
            )
        reason = padding_problem(source.config, longest)
        if reason and not isinstance(self.training.loader.collator, SingleCollator):
            raise UserError(f"{source.setting} needs collator=single, since {reason}.")
        return source

    def stop_tokens(self, model: Any) -> frozenset[int]:
        """The ids that end an answer of a transformers model, on this run's data."""
        from harness.generation.chat import stop_tokens

        return stop_tokens(model, self.source.tokenizer, self.splits.summary.get("stop_tokens", ()))

    def prepare_export(self, model: Any) -> Any:
        """Declares the trained stop tokens in a transformers model. Returns the tokeniser to save with it.

        That one's chat template renders, by default, what the run trains on.
        """
        from harness.data.text.template import plain_template
        from harness.models.model_files import check_saving
        from harness.models.vocabulary import declare_stop_tokens, with_defaults

        summary, source = self.splits.summary, self.source
        tokenizer = with_defaults(source.tokenizer, summary.get("template_args", {}))
        if summary.get("chats_without_template"):
            tokenizer.chat_template = plain_template(tokenizer)
        declare_stop_tokens(
            model, tokenizer, summary.get("stop_tokens", ()), source.new_rows.pieces if source.new_rows else ()
        )
        if self.trains:
            check_saving(source, model, tokenizer)
        return tokenizer

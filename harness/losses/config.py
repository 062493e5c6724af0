"""`LossConfig`, the base class that tells the harness all it needs to know about a loss. Imports no torch."""

from __future__ import annotations

import importlib
import logging
import pkgutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from harness.config.targets import builtin_targets
from harness.data.config import DataConfig, TextConfig
from harness.errors import UserError
from harness.models.config import AdapterConfig, DtypeName

if TYPE_CHECKING:
    import torch

    from harness.data.batch import Collator
    from harness.data.examples import Splits
    from harness.data.loader_config import CollatorConfig
    from harness.distributed.tensors import WeightShard
    from harness.distributed.world import World
    from harness.engine.loss import AnyLoss
    from harness.engine.trainer import DataFeed
    from harness.models.frozen import FrozenModel
    from harness.models.loading import InitialRows
    from harness.models.source import ModelSource
    from harness.models.trainable import TrainableModel

log = logging.getLogger(__name__)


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
        will_be_served = self.trains and adapter is None and not self.source.settings.is_builtin
        if will_be_served and self.world.is_main and "float32" in (export_dtype or str(self.source.stored_dtype)):
            message = "The export will be in float32, which SGLang and vLLM may serve as float16. To serve it, use %s."
            log.warning(message, "`harness export RUN --dtype bfloat16`")
        if is_loaded and not self.shards:
            model.to(self.world.device).check(packs=False)
            model.freeze_unused()
        return model

    def frozen_model(self, name: str | None = None, *, sharded: bool = False, key: str = "the model") -> FrozenModel:
        """A second model, by default `model.name`, on this rank's device and in the run's precision.

        Every rank must call it. `sharded` splits it over the ranks, and `key` is the setting that named it.
        """
        from harness.distributed.tensors import WeightShard
        from harness.models.frozen import FrozenModel

        source, world = self.source.second_model(name, key) if name else self.source, self.world
        shard = self.shard or WeightShard(world.dp_rank, world.dp_size)
        model = FrozenModel(
            source, self.dtype, world, packs=self.packs, shard=shard if sharded and shard.of > 1 else None
        )
        if model.is_sharded:
            self.sharded_models.append(model)
        return model

    def prepare_export(self, model: Any) -> Any:
        """Declares the trained stop tokens in a transformers model. Returns the tokeniser to save with it.

        That one's chat template renders, by default, what the run trains on.
        """
        from harness.data.text.template import plain_template
        from harness.models.model_files import rehearse
        from harness.models.vocabulary import declare_stop_tokens, with_defaults

        summary, source = self.splits.summary, self.source
        tokenizer = with_defaults(source.tokenizer, summary.get("template_args", {}))
        if summary.get("chats_without_template"):
            tokenizer.chat_template = plain_template(tokenizer)
        declare_stop_tokens(
            model, tokenizer, summary.get("stop_tokens", ()), source.new_rows.pieces if source.new_rows else ()
        )
        if self.trains:
            rehearse(source, model, tokenizer)
        return tokenizer


class Quality(NamedTuple):
    """The metric that picks the best checkpoint and ranks a sweep."""

    metric: str
    higher_is_better: bool


class Sizes(NamedTuple):
    """Parameter counts."""

    trained: int
    frozen: int = 0  # replicated on every rank, and never saved
    averaged: int = 0  # sharded and saved, but with no optimiser state
    base: int = 0  # frozen under an adapter: sharded, and never saved


class Panel(NamedTuple):
    """One panel of the dashboard."""

    title: str
    metric: str
    kind: Literal["line", "lines", "table", "page"] = "line"  # for `lines`, `metric` is a regular expression


@dataclass(frozen=True)
class LossConfig:
    """A subclass has a field for each key under `loss`, and imports what it builds inside its methods.

    That keeps torch out until every key has been checked. The loss itself never imports its config class.
    """

    name: str

    quality: ClassVar[Quality] = Quality("eval/loss", higher_is_better=False)
    reads_pairs: ClassVar[bool] = False
    takes_adapter: ClassVar[bool] = False
    demo_keys: ClassVar[tuple[str, ...]] = ()  # keys whose defaults are sized for a demo on a CPU
    # Keys under `loss` that change only speed or memory. The default is what version 0.1 allowed for every loss.
    may_change_on_resume: ClassVar[tuple[str, ...]] = (
        *("chunk_size", "activation_checkpointing", "attention", "feature_cache", "decode_prompts", "decode_tokens"),
    )
    path_keys: ClassVar[tuple[str, ...]] = ("warm_start",)  # relative to the directory in which the run began
    dashboard_title: ClassVar[str] = ""  # of the section that holds `panels`; by default the loss's name
    panels: ClassVar[tuple[Panel, ...]] = ()
    export_layouts: ClassVar[tuple[str, ...]] = ()  # for `harness export --layout`, the default first

    def sizes(self, source: ModelSource) -> Sizes | None:
        """For estimates of memory and disk, without reading any weight. None if unknown."""
        return None

    def sizes_with(self, adapter: AdapterConfig, source: ModelSource) -> Sizes | None:
        """An adapter's own weights are few, and left out."""
        sizes = self.sizes(source)
        return sizes._replace(trained=0, base=sizes.trained) if sizes and adapter.enabled else sizes

    def build_collator(self, collator: CollatorConfig, source: ModelSource) -> Collator[Any]:
        """Override it to fit the collator to the model, or to refuse one whose batches the loss cannot read."""
        return collator.build()

    def load_data(self, data: DataConfig, source: ModelSource) -> Splits[Any]:
        """Refuse unusable data or models here, since no weights have been read yet."""
        from harness.data.text.load import load_text_data

        data = data.as_kind(TextConfig)
        positions = getattr(source.config, "max_position_embeddings", None) or data.max_length
        splits = load_text_data(data, source.tokenizer, pairs=self.reads_pairs)
        if (
            0
            < positions
            < min(data.max_length, max(part.lengths.max(initial=0) for part in (splits.train, splits.all_held_out)))
        ):
            raise UserError(
                f"data.max_length={data.max_length} lets in examples longer than the {positions} positions of "
                f"{source.name}. Did you mean data.max_length={positions}?"
            )
        return splits

    def idle_keys(self) -> dict[str, str]:
        """Keys of this loss that its other settings leave without effect, each with the reason and the fix."""
        return {}

    def next_commands(self, run: str) -> dict[str, str]:
        """For the closing summary. `run` is the run's folder, quoted for a shell."""
        return {}

    def build(self, context: BuildContext) -> AnyLoss:
        raise NotImplementedError

    def convert_export(
        self, saved: Path, layout: str, source: ModelSource, output: Path, dtype: str | None = None
    ) -> str:
        """Rewrite what `Loss.export` saved in one of `export_layouts`. Returns what to tell the user."""
        raise NotImplementedError


def discover_losses() -> dict[str, type[LossConfig]]:
    """The built-in losses by name: whatever the `config.py` of each package beside this file registers."""
    for package in pkgutil.iter_modules([str(Path(__file__).parent)], f"{__package__}."):
        if package.ispkg:
            importlib.import_module(f"{package.name}.config")
    return builtin_targets(LossConfig)


Workshop = BuildContext  # the name of version 0.1

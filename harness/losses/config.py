"""What `loss._target_` names: a loss's settings, which know how to load its data and build it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from harness.data.config import DataConfig, TextConfig
from harness.errors import UserError

if TYPE_CHECKING:
    import torch

    from harness.data.batch import Collator
    from harness.data.examples import Splits
    from harness.data.loader_config import CollatorConfig
    from harness.engine.loss import AnyLoss
    from harness.engine.trainer import Feed
    from harness.models.source import ModelSource
    from harness.world import World


@dataclass(frozen=True)
class Workshop:
    """What a loss is built from."""

    source: ModelSource
    splits: Splits[Any]
    training: Feed
    held_out: Feed
    steps: int
    dtype: torch.dtype  # of matrix products, and so of frozen models
    cache_root: Path
    world: World
    seed: int
    shards: bool  # whether FSDP will split the loss, so that large weights are best left on the meta device

    @property
    def packs(self) -> bool:
        return self.training.loader.collator.packs


class Quality(NamedTuple):
    """The metric that picks the best checkpoint and ranks a sweep."""

    metric: str
    higher_is_better: bool


class Sizes(NamedTuple):
    """Counts of parameters."""

    trained: int
    frozen: int = 0  # whole on every rank, and never saved
    averaged: int = 0  # sharded and saved, but with no optimiser state


@dataclass(frozen=True)
class LossConfig:
    """Subclasses import torch only inside their methods, so that a bad key is refused at once."""

    name: str

    quality: ClassVar[Quality] = Quality("eval/loss", higher_is_better=False)
    reads_pairs: ClassVar[bool] = False
    demo_keys: ClassVar[tuple[str, ...]] = ()  # keys whose defaults are sized for a demo on a CPU

    def sizes(self, source: ModelSource) -> Sizes | None:
        """Without reading a weight, to say what memory and disk a run needs. None if unknown."""
        return None

    def build_collator(self, collator: CollatorConfig, source: ModelSource) -> Collator[Any]:
        """The place to fit a collator to the model, or to refuse one whose batches the loss cannot read."""
        return collator.build()

    def load_data(self, data: DataConfig, source: ModelSource) -> Splits[Any]:
        """Also the place to refuse data or a model that cannot work: no weights have been read yet."""
        from harness.data.text.load import load_text_data

        data = data.as_kind(TextConfig)
        positions = getattr(source.config, "max_position_embeddings", None) or data.max_length
        splits = load_text_data(data, source.tokenizer, pairs=self.reads_pairs)
        if positions < min(data.max_length, max(part.lengths.max(initial=0) for part in (splits.train, splits.eval))):
            raise UserError(
                f"data.max_length={data.max_length} lets in examples longer than the {positions} positions of "
                f"{source.name}. Did you mean data.max_length={positions}?"
            )
        return splits

    def idle_keys(self) -> dict[str, str]:
        """Keys of this loss that its other settings switch off, each with the reason and the cure."""
        return {}

    def next_commands(self, run: str) -> dict[str, str]:
        """For the closing summary. `run` is the run's folder, quoted for a shell."""
        return {}

    def build(self, workshop: Workshop) -> AnyLoss:
        raise NotImplementedError

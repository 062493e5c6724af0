"""`LossConfig`, the base class that tells the harness all it needs to know about a loss. Imports no torch."""

from __future__ import annotations

import importlib
import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from harness.config.targets import builtin_targets
from harness.data.config import DataConfig, TextConfig
from harness.errors import UserError
from harness.losses.context import BuildContext
from harness.models.config import AdapterConfig

if TYPE_CHECKING:
    from harness.data.batch import Collator
    from harness.data.examples import Splits
    from harness.data.loader_config import CollatorConfig
    from harness.engine.loss import AnyLoss
    from harness.models.source import ModelSource


class Quality(NamedTuple):
    """The metric that picks the best checkpoint and ranks a sweep."""

    metric: str
    higher_is_better: bool


class Sizes(NamedTuple):
    """Parameter counts."""

    trained: int
    frozen: int = 0  # on every rank unless the `target` group says otherwise, and never saved
    averaged: int = 0  # sharded and saved, but with no optimiser state
    base: int = 0  # frozen under an adapter: sharded, and never saved
    per_lora_rank: int = 0  # that an adapter would have if it were on every matrix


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
    has_target: ClassVar[bool] = False  # whether `model.name` is a frozen model that it learns to imitate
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
        from harness.models.structure import max_positions

        data = data.as_kind(TextConfig)
        positions = max_positions(source.config)
        splits = load_text_data(data, source.tokenizer, pairs=self.reads_pairs)
        if positions and positions < min(data.max_length, splits.longest):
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

    def default_layout(self, saved: Path, source: ModelSource) -> str:
        """Of `export_layouts`, for what `Loss.export` saved."""
        return self.export_layouts[0]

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

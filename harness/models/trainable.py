"""The language model that a run trains, in full or through an adapter. The engine shards, checks and exports it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from harness.models.adapter import Adapter
from harness.models.language_model import LanguageModel
from harness.models.loading import InitialRows
from harness.models.saving import export_model, weights_under
from harness.models.source import ModelSource

_PREFIX = "model."  # of the transformers model's names


class TrainableModel(LanguageModel):
    """Its `state_dict`, and so a checkpoint, leaves out what is frozen: that is read from the source again."""

    def __init__(
        self,
        model: Any,
        source: ModelSource,
        tokenizer: Any,
        *,
        packs: bool,
        adapter: Adapter | None = None,  # one that is in `model` already
        export_dtype: torch.dtype | None = None,
        initial_rows: InitialRows | None = None,  # if `model` is on the meta device
    ) -> None:
        super().__init__(model, source.name, packs=packs)
        self.source, self.tokenizer, self.packs, self.adapter = source, tokenizer, packs, adapter
        self._export_dtype, self._initial_rows = export_dtype, initial_rows
        self._unsaved = [
            name
            for name, tensor in self.state_dict(keep_vars=True).items()
            if not tensor.requires_grad and (adapter or isinstance(tensor, nn.Parameter))
        ]
        self.register_state_dict_post_hook(_leave_out_frozen)

    @property
    def exports_float32(self) -> bool:
        """As a whole model that could be served."""
        is_servable = self.adapter is None and not self.source.settings.is_builtin
        return is_servable and (self._export_dtype or self.source.stored_dtype) == torch.float32

    def initial_rows(self, name: str, rows: slice) -> Tensor:
        name = name.removeprefix(_PREFIX)
        assert self._initial_rows is not None
        return self._initial_rows(self.adapter.base_names[name] if self.adapter else name, rows)

    def export(self, weights: Mapping[str, Tensor], folder: Path) -> None:
        """A folder that transformers loads, or with an adapter one that peft loads. `weights` is its `state_dict`."""
        own = weights_under(_PREFIX, weights)
        if self.adapter:
            self.adapter.export(own, self.tokenizer, folder, self._export_dtype)
        else:
            export_model(self.source, self.model, own, self.tokenizer, folder, self._export_dtype)


def export_weights(models: Mapping[str, TrainableModel], weights: Mapping[str, Tensor], folder: Path) -> None:
    """`weights` is the `state_dict` of a module that holds `models` under these names. Several get a folder each."""
    for name, model in models.items():
        (place := folder / name if len(models) > 1 else folder).mkdir(exist_ok=True)
        model.export(weights_under(f"{name}.", weights), place)
    if others := [name for name in weights if not name.startswith(tuple(f"{each}." for each in models))]:
        # Not beside a model's files, where a server would take them for the model's.
        (place := folder / "other_weights" if models else folder).mkdir(exist_ok=True)
        save_file({name: weights[name].contiguous().clone() for name in others}, place / "model.safetensors")


def _leave_out_frozen(model: TrainableModel, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    for name in model._unsaved:
        del state[prefix + name]

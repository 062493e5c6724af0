"""The language model that a run trains, in full or through an adapter. The engine shards, checks and exports it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.distributed.tensors import LazyWeights
from harness.models.adapter import Adapter
from harness.models.language_model import LanguageModel
from harness.models.loading import InitialRows
from harness.models.saving import export_model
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
        super().__init__(model, source.name)
        self.source, self.tokenizer, self.packs, self.adapter = source, tokenizer, packs, adapter
        self._export_dtype, self._initial_rows = export_dtype, initial_rows
        self._unsaved = [
            name
            for name, tensor in self.state_dict(keep_vars=True).items()
            if not tensor.requires_grad and (adapter or isinstance(tensor, nn.Parameter))
        ]
        self.register_state_dict_post_hook(_leave_out_frozen)

    def initial_rows(self, name: str, rows: slice) -> Tensor:
        name = name.removeprefix(_PREFIX)
        assert self._initial_rows is not None
        return self._initial_rows(self.adapter.base_names[name] if self.adapter else name, rows)

    def export(self, weights: Mapping[str, Tensor], folder: Path) -> None:
        """A folder that transformers loads, or with an adapter one that peft loads. `weights` is its `state_dict`."""
        own = LazyWeights((name.removeprefix(_PREFIX) for name in weights), lambda name: weights[_PREFIX + name])
        if self.adapter:
            self.adapter.export(own, self.tokenizer, folder, self._export_dtype)
        else:
            export_model(self.source, self.model, own, self.tokenizer, folder, self._export_dtype)


def _leave_out_frozen(model: TrainableModel, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    for name in model._unsaved:
        del state[prefix + name]

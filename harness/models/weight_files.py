"""A pretrained model's weights by the names that the model gives them, read from its files a few rows at a time."""

import re
from typing import Any

import torch
from torch import Tensor

from harness.models.safetensors_files import StoredTensor
from harness.models.source import ModelSource


class WeightFiles:
    """Holds the tensors that are stored as the model has them. transformers rearranges some, such as fused experts."""

    def __init__(self, source: ModelSource, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

        own, self._new_rows = model.state_dict(keep_vars=True), source.new_rows
        conversions = get_model_conversion_mapping(model)
        renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        converters = [each for each in conversions if isinstance(each, WeightConverter)]
        layers = (model.get_input_embeddings(), model.get_output_embeddings())
        by_token = {id(weight) for layer in layers if layer and source.new_rows for weight in layer.parameters()}
        self._resized = {name for name, tensor in own.items() if id(tensor) in by_token}
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        self.unread: list[StoredTensor] = []  # by transformers, but servers use them: multi-token heads, for one
        found: dict[int, StoredTensor] = {}  # by id, since a tied weight is stored under any one of its names
        for key, stored in source.stored_tensors.items():
            name, converter = rename_source_key(key, renamings, converters, model.base_model_prefix, own)
            if name not in own and key in own:
                name, converter = key, None
            fixed = slice(name in self._resized, None)
            if name not in own:
                self.unread += [stored] * any(re.search(pattern, key) for pattern in ignored)
            elif stored.dtype and not converter and stored.shape[fixed] == list(own[name].shape)[fixed]:
                found.setdefault(id(own[name]), stored)
        self._stored = {name: found[id(tensor)] for name, tensor in own.items() if id(tensor) in found}
        self.conversions = [each for each in conversions if each.was_used()]

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def rows(self, name: str, rows: slice | None = None) -> Tensor:
        weight = self._stored[name].read()
        if self._new_rows and name in self._resized:
            return self._new_rows.applied(weight, rows or slice(None), torch.float32)
        return weight[rows] if rows else weight

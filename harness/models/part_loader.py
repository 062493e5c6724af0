"""Gives some modules of a model on the meta device their pretrained weights, and reads no others."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from harness.errors import UserError
from harness.models.safetensors_files import StoredTensor
from harness.models.source import ModelSource


class PartLoader:
    """transformers converts the tensors as in `from_pretrained`: it renames them, fuses experts and dequantises."""

    def __init__(self, source: ModelSource, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
        from transformers.quantizers.auto import get_hf_quantizer

        self._source, self._model = source, model
        with source.reporting_load_errors():
            self._quantizer, *_ = get_hf_quantizer(source.dequantising_config(), None, None, True, {})
        self._conversions: list[Any] = get_model_conversion_mapping(model, hf_quantizer=self._quantizer)
        renamings = [each for each in self._conversions if isinstance(each, WeightRenaming)]
        converters = [each for each in self._conversions if isinstance(each, WeightConverter)]
        own = model.state_dict(keep_vars=True)
        self._stored = defaultdict[str, list[StoredTensor]](list)  # by the model's name for what they become
        for key, stored in source.stored_tensors.items():
            name, _ = rename_source_key(key, renamings, converters, model.base_model_prefix, own)
            self._stored[key if name not in own and key in own else name].append(stored)
        names = defaultdict[int, list[str]](list)
        for name, tensor in own.items():
            names[id(tensor)].append(name)
        self._tied = {name: names[id(tensor)] for name, tensor in own.items()}  # each with its other names

    def load(self, modules: Iterable[nn.Module]) -> None:
        """The modules' own parameters and stored buffers, on the host and in the model's dtype."""
        from transformers.core_model_loading import convert_and_load_state_dict_in_model
        from transformers.modeling_utils import LoadStateDictConfig
        from transformers.utils.logging import disable_progress_bar

        names, model = self._names(modules), self._model
        files = {each.name: each for name in names for tied in self._tied[name] for each in self._stored[tied]}
        settings = LoadStateDictConfig(
            dtype=model.dtype, hf_quantizer=self._quantizer, weight_mapping=copy.deepcopy(self._conversions)
        )
        disable_progress_bar()
        with self._source.reporting_load_errors():
            stored = {key: each.read() for key, each in files.items()}
            report, _ = convert_and_load_state_dict_in_model(model, stored, settings)
        own = model.state_dict(keep_vars=True)
        for name in names:
            loaded = [tied for tied in self._tied[name] if tied not in report.missing_keys]
            if not loaded:
                raise UserError(f"{self._source.setting} has no weights for {name}. Choose a complete checkpoint.")
            if name not in loaded:
                self._set(name, own[loaded[0]])

    def free(self, module: nn.Module) -> None:
        for name in self._names(module.modules()):
            if isinstance(tensor := getattr(*self._place(name)), nn.Parameter):
                self._set(name, nn.Parameter(torch.empty_like(tensor, device="meta"), requires_grad=False))

    def _names(self, modules: Iterable[nn.Module]) -> list[str]:
        wanted = set(modules)
        return [name for name in self._tied if self._place(name)[0] in wanted]

    def _place(self, name: str) -> tuple[nn.Module, str]:
        owner, _, attribute = name.rpartition(".")
        return self._model.get_submodule(owner), attribute

    def _set(self, name: str, tensor: Tensor) -> None:
        setattr(*self._place(name), tensor)

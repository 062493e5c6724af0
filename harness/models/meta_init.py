"""Builds a language model on the meta device, so that each rank can load and save only its own shard."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from harness.models.source import ModelSource
from harness.models.vocabulary import NewRows

_INDEX, _SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_MIN_PARTS, _MAX_PART_BYTES = 8, 2 * 10**9


def meta_causal_lm(source: ModelSource) -> Any:
    """Parameters on the meta device. Buffers, such as rotary frequencies, are computed and real."""
    from transformers import AutoModelForCausalLM, GenerationConfig

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(source.config), dtype=torch.float32, trust_remote_code=source.settings.trust_remote_code
        )
    if generation := source.optional_json("generation_config.json"):
        model.generation_config = GenerationConfig.from_dict(generation)
    return model


def save_in_parts(model: Any, weights: Mapping[str, Tensor], folder: Path) -> None:
    """What `save_pretrained` writes, with only one file's tensors in memory at a time."""
    total = 4 * count_parameters(model)
    limit, files, part = min(total / _MIN_PARTS, _MAX_PART_BYTES), dict[str, str](), {}
    for count, name in enumerate(weights, start=1):
        part[name] = weights[name].contiguous()
        if sum(weight.nbytes for weight in part.values()) >= limit or count == len(weights):
            file = f"model-{len(set(files.values())) + 1:05}.safetensors"
            save_file(part, folder / file, metadata={"format": "pt"})
            files |= dict.fromkeys(part, file)
            part.clear()
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / _INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__.removeprefix("FSDP")], torch.float32
    config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


class WeightFiles:
    def __init__(self, files: dict[str, tuple[Path, str]], resized: dict[str, NewRows]) -> None:
        self._resized = resized  # the embedding and the output matrix, if there are new tokens
        self._files = files  # by the model's name of a parameter: its file, and its name there

    @classmethod
    def of(cls, source: ModelSource, model: Any) -> "WeightFiles | None":
        """None unless every parameter is stored unchanged. transformers rearranges some, such as fused experts."""
        stored: dict[str, tuple[Path, list[int]]] = {}
        for path in _safetensors(source):
            with safe_open(path, "pt") as file:
                stored |= {name: (path, file.get_slice(name).get_shape()) for name in file.offset_keys()}
        aliases: dict[int, list[str]] = {}  # a tied weight is stored under any one of its names
        for name, parameter in model.named_parameters(remove_duplicate=False):
            aliases.setdefault(id(parameter), []).extend([name, name.removeprefix(f"{model.base_model_prefix}.")])
        files, resized = {}, {}
        by_token = {id(layer.weight) for layer in (model.get_input_embeddings(), model.get_output_embeddings())}
        for name, parameter in model.named_parameters():
            found = next((alias for alias in aliases[id(parameter)] if alias in stored), None)
            if source.new_rows and id(parameter) in by_token:
                resized[name] = source.new_rows
            fixed = slice(name in resized, None)
            if found is None or stored[found][1][fixed] != list(parameter.shape)[fixed]:
                return None
            files[name] = stored[found][0], found
        return cls(files, resized)

    def rows(self, name: str, rows: slice) -> Tensor:
        path, stored_name = self._files[name]
        with safe_open(path, "pt") as file:  # opened for each, so that no mapped page stays resident
            weight = file.get_tensor(stored_name)
            if new_rows := self._resized.get(name):
                return new_rows.applied(weight, rows, torch.float32)
            return weight[rows].to(torch.float32, copy=True)


def _safetensors(source: ModelSource) -> list[Path]:
    if source.settings.is_builtin:
        return []
    names = sorted(set(source.optional_json(_INDEX).get("weight_map", {}).values())) or [_SINGLE_FILE]
    if not (folder := Path(source.name).expanduser()).is_dir():
        from huggingface_hub import snapshot_download

        folder = Path(snapshot_download(source.name, revision=source.revision, allow_patterns=names))
    return [folder / name for name in names if (folder / name).is_file()]

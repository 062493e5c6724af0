"""Writes a transformers model as its weights are gathered, so that a rank never holds a full model to export it."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from harness.distributed.tensors import LazyWeights
from harness.models.meta_init import meta_causal_lm
from harness.models.model_files import save_configs, save_tokenizer
from harness.models.safetensors_files import INDEX, SINGLE_FILE, NamedTensors, StoredTensor, write_safetensors
from harness.models.source import ModelSource
from harness.models.weight_files import WeightFiles

_MAX_SINGLE_FILE_BYTES = 50 * 10**9  # as in `save_pretrained`
_MAX_PART_BYTES = 2 * 10**9


def weights_under(prefix: str, weights: Mapping[str, Tensor]) -> LazyWeights:
    """Those whose names start with `prefix`, without it."""
    names = [name.removeprefix(prefix) for name in weights if name.startswith(prefix)]
    return LazyWeights(names, lambda name: weights[prefix + name])


def export_model(
    source: ModelSource,
    trained: Any,
    weights: Mapping[str, Tensor],
    tokenizer: Any,
    folder: Path,
    dtype: torch.dtype | None = None,
) -> None:
    """The whole model, laid out as its source is. `trained` gives the configs, and the source what `weights` lacks."""
    dtype = dtype or source.stored_dtype
    model = meta_causal_lm(source, dtype, whole=True)
    model.config, model.generation_config = trained.config, trained.generation_config
    files = WeightFiles(source, model)
    if not hasattr(source.own_config, "quantization_config"):  # whose names are those of the quantised tensors
        model._weight_conversions = files.conversions
    pretrained = cache(lambda: source.causal_lm(source.stored_dtype, whole=True).state_dict())

    def weight(name: str) -> Tensor:
        return weights[name] if name in weights else files.rows(name) if name in files else pretrained()[name]

    save_tokenizer(source, tokenizer, folder)
    save_by_layer(source, model, LazyWeights(model.state_dict(), weight), folder, dtype, files.unread)


def save_by_layer(
    source: ModelSource,
    model: Any,
    weights: Mapping[str, Tensor],
    folder: Path,
    dtype: torch.dtype,
    copied: Sequence[StoredTensor] = (),
) -> None:
    """What `save_pretrained` writes. `model` gives only names and shapes, and may be on the meta device."""
    from transformers.core_model_loading import revert_weight_conversion

    own = model.state_dict()
    names = sorted(set(weights) - {*model.all_tied_weights_keys, *(model._keys_to_ignore_on_save or ())})
    like = revert_weight_conversion(model, {name: own[name].to("meta") for name in names})
    copied = [each for each in copied if each.dtype and each.name not in like]
    like |= {each.name: torch.empty(each.shape, device="meta") for each in copied}

    def converted() -> Iterator[tuple[str, Tensor]]:
        for _, layer in itertools.groupby(names, _layer_of):  # transformers converts some weights of a layer together
            yield from revert_weight_conversion(model, {name: weights[name] for name in layer}).items()
        yield from ((each.name, each.read()) for each in copied)

    def in_file(name: str, tensor: Tensor) -> Tensor:
        """A half-precision model keeps a few tensors in float32, such as a router's bias."""
        stored = source.stored_tensors.get(name)
        is_kept = stored and stored.dtype == torch.float32 != source.stored_dtype
        return tensor.to(torch.float32 if is_kept else dtype) if tensor.is_floating_point() else tensor

    save_configs(source, model, folder, dtype)
    _write_weights({name: in_file(name, tensor) for name, tensor in like.items()}, converted(), folder)


def _write_weights(like: Mapping[str, Tensor], tensors: NamedTensors, folder: Path) -> None:
    """One file, or for a large model several and their index. `like` gives the shapes and dtypes beforehand."""
    total = sum(tensor.nbytes for tensor in like.values())
    if total <= _MAX_SINGLE_FILE_BYTES:
        write_safetensors(folder / SINGLE_FILE, like, tensors)
        return
    files, part = dict[str, str](), dict[str, Tensor]()
    for name, tensor in tensors:
        part[name] = tensor.to(like[name].dtype).contiguous()
        if sum(weight.nbytes for weight in part.values()) >= _MAX_PART_BYTES or len(files) + len(part) == len(like):
            file = f"model-{len(set(files.values())) + 1:05}.safetensors"
            save_file(part, folder / file, metadata={"format": "pt"})
            files |= dict.fromkeys(part, file)
            part.clear()
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _layer_of(name: str) -> str:
    return match[0] if (match := re.match(r".*?\.\d+\.", name)) else name

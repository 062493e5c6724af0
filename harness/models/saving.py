"""Writes weights as they are gathered, so that a rank never holds a full model to export it."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from harness.models.source import save_pretrained

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_MAX_SINGLE_FILE_BYTES = 50 * 10**9  # as in `save_pretrained`
_MIN_PARTS, _MAX_PART_BYTES = 8, 2 * 10**9
_DTYPE_NAMES = {torch.float32: "F32", torch.int64: "I64", torch.int32: "I32", torch.uint8: "U8", torch.bool: "BOOL"}

NamedTensors = Iterable[tuple[str, Tensor]]


def write_safetensors(path: Path, like: Mapping[str, Tensor], tensors: NamedTensors) -> None:
    """What `save_file` writes, which needs all tensors at once. `like` gives their shapes and dtypes beforehand."""
    entries, end = dict[str, Any](), 0
    for name in sorted(like, key=lambda name: (-like[name].itemsize, name)):  # which keeps each one aligned
        offsets = [end, end := end + like[name].nbytes]
        entries[name] = {"dtype": _DTYPE_NAMES[like[name].dtype], "shape": like[name].shape, "data_offsets": offsets}
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        start = file.write(len(header).to_bytes(8, "little") + header)
        for name, tensor in tensors:
            if name not in entries or tensor.shape != like[name].shape:
                raise ValueError(f"{path.name} has no place for {name} of shape {list(tensor.shape)}.")
            file.seek(start + entries.pop(name)["data_offsets"][0])
            file.write(tensor.detach().to("cpu", like[name].dtype).contiguous().numpy().data)
    if entries:
        raise ValueError(f"{path.name} got no values for {', '.join(entries)}.")


def save_by_layer(model: Any, weights: Mapping[str, Tensor], folder: Path) -> None:
    """What `save_pretrained` writes. transformers converts back the weights of a layer, some of them together."""
    from transformers.core_model_loading import revert_weight_conversion

    def layer_of(name: str) -> str:
        return match[0] if (match := re.match(r".*?\.\d+\.", name)) else name

    def converted() -> Iterator[tuple[str, Tensor]]:
        for _, layer in itertools.groupby(sorted(names), layer_of):
            yield from revert_weight_conversion(model, {name: weights[name] for name in layer}).items()

    own, names = model.state_dict(), set(weights) - set(model._keys_to_ignore_on_save or ())
    on_meta = {name: torch.empty(own[name].shape, dtype=own[name].dtype, device="meta") for name in names}
    if sum(weight.nbytes for weight in on_meta.values()) > _MAX_SINGLE_FILE_BYTES:
        save_in_parts(model, converted(), folder)
    else:
        _save_configs(model, folder)
        write_safetensors(folder / SINGLE_FILE, revert_weight_conversion(model, on_meta), converted())


def save_in_parts(model: Any, tensors: NamedTensors, folder: Path) -> None:
    """Several files and their index, with only one file's tensors in memory at a time."""
    _save_configs(model, folder)
    total = sum(parameter.numel() * parameter.itemsize for parameter in model.parameters())
    limit, files, part = min(total / _MIN_PARTS, _MAX_PART_BYTES), dict[str, str](), dict[str, Tensor]()

    def write_part() -> None:
        file = f"model-{len(set(files.values())) + 1:05}.safetensors"
        save_file(part, folder / file, metadata={"format": "pt"})
        files.update(dict.fromkeys(part, file))
        part.clear()

    for name, tensor in tensors:
        part[name] = tensor.contiguous()
        if sum(weight.nbytes for weight in part.values()) >= limit:
            write_part()
    if part:
        write_part()
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _save_configs(model: Any, folder: Path) -> None:
    """And the model's own code, if it has any."""
    save_pretrained(model, folder, state_dict={})
    (folder / SINGLE_FILE).unlink(missing_ok=True)

"""safetensors files, listed without reading their values and written one tensor at a time."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
HEADS_FILE = "heads/model.safetensors"  # iBOT's: apart, for programs that load every such file of a folder
_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_INTEGERS = {"I64": torch.int64, "I32": torch.int32, "U8": torch.uint8, "BOOL": torch.bool}
_DTYPE_NAMES = {dtype: name for name, dtype in (_FLOATS | _INTEGERS).items()}

NamedTensors = Iterable[tuple[str, Tensor]]


class StoredTensor(NamedTuple):
    path: Path
    name: str
    shape: list[int]
    dtype: torch.dtype | None  # None for integers and quantised values

    def read(self) -> Tensor:
        """Mapped from the file. That is opened for each tensor, so that no page stays resident."""
        with safe_open(self.path, "pt") as file:
            return file.get_tensor(self.name)


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    with safe_open(path, "pt") as file:
        parts = {name: file.get_slice(name) for name in file.offset_keys()}
        return {
            name: StoredTensor(path, name, part.get_shape(), _FLOATS.get(part.get_dtype()))
            for name, part in parts.items()
        }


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
            file.write(
                tensor.detach().to("cpu", like[name].dtype).contiguous().flatten().view(torch.uint8).numpy().data
            )
    if entries:
        raise ValueError(f"{path.name} got no values for {', '.join(entries)}.")

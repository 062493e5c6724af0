"""Helpers for tensors on any device, sharded or not: precision, moving inputs, shards, a lazy state dict."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from harness.distributed.world import World
from harness.trace import scope

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def precision(asked: str | None, device: torch.device) -> str:
    return asked or ("fp32" if device.type == "cpu" else "bf16")


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)


def move(value: Any, device: torch.device) -> Any:
    """A copy of `value` with its tensors on `device`. NumPy arrays stay on the host."""
    if device.type == "cpu" or isinstance(value, World):
        return value
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=True)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (field.name for field in dataclasses.fields(value) if field.init)
        return dataclasses.replace(value, **{name: move(getattr(value, name), device) for name in fields})
    if isinstance(value, dict):
        return {key: move(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [move(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


class LazyWeights(Mapping[str, Tensor]):
    """Caches nothing, so a reader that writes as it goes never holds the full model."""

    def __init__(self, names: Iterable[str], fetch: Callable[[str], Tensor]) -> None:
        self._names, self._fetch = dict.fromkeys(names), fetch

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise KeyError(name)
        return self._fetch(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def local_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def full_tensor(tensor: Tensor) -> Tensor:
    """A collective, if the tensor is sharded."""
    if not hasattr(tensor, "full_tensor"):
        return tensor
    with scope("wait"):
        return tensor.full_tensor()


def local_rows(sharded: Tensor, world: World) -> slice:
    """FSDP cuts the first axis as `torch.chunk` does, so the last ranks may hold fewer rows, or none."""
    start = min(world.dp_rank * -(-len(sharded) // world.dp_size), len(sharded))
    return slice(start, start + len(local_part(sharded)))

"""Helpers for tensors on any device, sharded or not: precision, moving inputs, shards, a lazy state dict."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from harness.distributed.device import is_cpu, is_simulated
from harness.distributed.world import World
from harness.trace import scope

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def precision(asked: str | None, device: torch.device) -> str:
    return asked or ("fp32" if is_cpu(device) else "bf16")


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)


def move(value: Any, device: torch.device) -> Any:
    """A copy of `value` with its tensors on `device`, without waiting for it. NumPy arrays stay on the host."""
    if device.type == "cpu" and not is_simulated():
        return value
    return map_tensors(lambda tensor: _pin(tensor, device).to(device, non_blocking=True), value)


def pin(value: Any, device: torch.device) -> Any:
    """A copy of `value` in memory that `device` can read while the host goes on. Any thread may call it."""
    if device.type == "cpu":
        return value
    with torch.accelerator.device_index(device.index):  # a new thread would use device 0
        return map_tensors(lambda tensor: _pin(tensor, device), value)


def _pin(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.pin_memory() if tensor.is_cpu and device.type not in ("cpu", "meta") else tensor


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Looks inside dataclasses, tuples, lists and dicts."""
    if isinstance(value, Tensor):
        return function(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type | World):
        fields = (field.name for field in dataclasses.fields(value) if field.init)
        return dataclasses.replace(value, **{name: map_tensors(function, getattr(value, name)) for name in fields})
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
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
        return _gather_rows(tensor) if _is_sharded_over_gloo(tensor) else tensor.full_tensor()


def _is_sharded_over_gloo(tensor: Any) -> bool:
    *outer, last = tensor.placements
    is_fsdp_shard = last.is_shard(0) and all(each.is_replicate() for each in outer)
    needs_graph = tensor.requires_grad and torch.is_grad_enabled()
    return is_fsdp_shard and not needs_graph and dist.get_backend(tensor.device_mesh.get_group(len(outer))) == "gloo"


def _gather_rows(sharded: Any) -> Tensor:
    """DTensor would use gloo's coalesced all-gather, whose worker threads can abort with a double free."""
    local, group = sharded.to_local(), sharded.device_mesh.get_group(sharded.device_mesh.ndim - 1)
    gathered = local.new_empty(group.size(), -(-len(sharded) // group.size()), *local.shape[1:])
    padded = torch.zeros_like(gathered[0])
    padded[: len(local)] = local
    dist.all_gather(list(gathered), padded, group=group)
    return gathered.flatten(0, 1)[: len(sharded)]


class WeightShard(NamedTuple):
    """One of the parts into which FSDP cuts the first axis of every parameter."""

    number: int
    of: int

    def rows(self, length: int) -> slice:
        """As `torch.chunk` cuts, so the last shards may hold fewer rows, or none."""
        each = -(-length // self.of)
        return slice(min(self.number * each, length), min((self.number + 1) * each, length))


def local_rows(sharded: Any) -> slice:
    mesh = sharded.device_mesh
    return WeightShard(mesh.get_coordinate()[-1], mesh.shape[-1]).rows(len(sharded))

"""What differs between devices: the default precision, and moving a loss's inputs."""

import dataclasses
from typing import Any

import torch

from harness.distributed.world import World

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

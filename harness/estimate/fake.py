"""One rank of a job, without devices or peers. Its device's tensors are fake: they have shapes but no values.

The host's tensors stay real, since a loss computes with them, for example to find its targets.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar
from unittest.mock import patch

import torch
import torch.distributed as dist
import transformers.utils.import_utils
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake
from torch.distributed._tools import fake_collectives  # noqa: F401 (registers them for fake tensors)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes

from harness.distributed.world import DP, World

T = TypeVar("T")


@dataclass
class FakeWorld(World):
    """Rank 0, whose peers all have what it has."""

    def gather(self, value: T) -> list[T]:
        return [value] * self.dp_size

    def gather_all(self, value: T) -> list[T]:
        return [value] * self.size

    def barrier(self, task: str) -> None:
        pass

    def shard_mesh(self, shard_size: int | None) -> DeviceMesh:
        with _disable_current_modes():
            return super().shard_mesh(shard_size)


@contextmanager
def fake_world(ranks: int) -> Iterator[World]:
    if ranks == 1:
        yield FakeWorld()
        return
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        group: Any = dist.group.WORLD
        yield FakeWorld(
            size=ranks, timeout=timedelta(minutes=1), mesh=DeviceMesh.from_group(group, "cpu", mesh_dim_names=(DP,))
        )
    finally:
        dist.destroy_process_group()


@contextmanager
def fake_tensors() -> Iterator[None]:
    """Every new tensor is fake. The libraries are kept on the path that they take with real ones."""
    with ExitStack() as stack:
        # transformers would skip each check that reads a tensor, and with it a host sync.
        stack.enter_context(patch.object(transformers.utils.import_utils, "is_fake_tensor", lambda _: False))
        # DDP reads its peers' shapes, and after the first step their order of gradients.
        stack.enter_context(patch("torch.nn.parallel.distributed._verify_param_shape_across_processes"))
        stack.enter_context(patch.object(dist.Reducer, "_rebuild_buckets", lambda _: False))
        # `Module.to` would swap each fake parameter with its copy, which fails while the fake mode refers to it.
        stack.enter_context(patch.object(torch.utils, "swap_tensors", lambda old, new: setattr(old, "data", new)))
        # DTensor finds an operator's output shape by running it on whole, unsharded tensors, which are never allocated.
        name = "_propagate_tensor_meta_non_cached"
        stack.enter_context(patch.object(ShardingPropagator, name, _on_the_host(getattr(ShardingPropagator, name))))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor")  # as `deepcopy` does
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield


def all_reduce_bucket(_: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A communication hook for DDP, whose own expects a result that the fake process group does not give."""
    dist.all_reduce(bucket.buffer())
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


def _on_the_host(function: Callable[..., T]) -> Callable[..., T]:
    def call(*arguments: Any, **options: Any) -> T:
        with _disable_current_modes():
            return function(*arguments, **options)

    return call


class HostAndDevice(TorchFunctionMode):
    """A call runs on the device if it names one or has a tensor there, and otherwise for real, on the host.

    Calls `on_sync` for each that would make the host wait for the device.
    """

    def __init__(self, on_sync: Callable[[], None]) -> None:
        super().__init__()
        self._on_sync = on_sync

    def reading_lists(self) -> AbstractContextManager[Any]:
        """A fake tensor has its own `tolist`, which no mode sees."""
        return patch.object(FakeTensor, "tolist", lambda tensor: self._read(tensor).tolist())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.cpu or (func is Tensor.to and "cpu" in (*args[1:], kwargs.get("device"))):
            return self._read(args[0]) if _on_device(args[0]) else args[0]
        if not _on_device((*args, *kwargs.values())):
            return _on_the_host(func)(*args, **kwargs)
        if func is Tensor.to and not _on_device(args[0]):
            if not kwargs.get("non_blocking"):
                self._on_sync()
            return func(torch.empty(args[0].shape, dtype=args[0].dtype), *args[1:], **kwargs)
        if func is torch.tensor or (func in (Tensor.__getitem__, Tensor.__setitem__) and _has_host_tensor(args[1])):
            self._on_sync()  # a blocking copy to the device
        return func(*args, **kwargs)

    def _read(self, tensor: Tensor) -> Tensor:
        self._on_sync()
        return _on_the_host(torch.zeros)(tensor.shape, dtype=tensor.dtype)


def _on_device(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_on_device, value))
    return isinstance(value, FakeTensor | torch.device) or (isinstance(value, Tensor) and is_fake(value))


def _has_host_tensor(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, list) or (isinstance(part, Tensor) and not _on_device(part)) for part in parts)

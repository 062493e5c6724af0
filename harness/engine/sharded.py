"""FSDP2. A loss that leaves its parameters on the meta device is never whole on any rank."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method

from harness.engine.loss import AnyLoss
from harness.engine.parallel import Parallel
from harness.engine.weights import LazyWeights, local_part, own_rows, whole
from harness.trace import scope
from harness.world import World

_M_MMAP_THRESHOLD, _MAPPED_FROM_BYTES = -3, 2**20


class Sharded(Parallel):
    is_sharded = True

    def __init__(self, loss: AnyLoss, world: World) -> None:
        super().__init__(loss, world)
        if world.device.type == "cpu":
            _keep_weights_off_the_heap()
        mesh = init_device_mesh(world.device.type, (world.size,))
        for unit in [*loss.shard_units(), loss]:
            fully_shard(unit, mesh=mesh)
        if any(parameter.is_meta for parameter in loss.parameters()):
            self._fill_shards()
        for method in ("start", "prepare"):
            register_fsdp_forward_method(loss, method)
        self._units = [module for module in loss.modules() if isinstance(module, FSDPModule)]
        if world.device.type == "cpu":  # elsewhere these run on side streams and block nothing
            for sharded in self._units:
                sharded.set_custom_all_gather(_Timed("all_gather"))  # type: ignore[arg-type]
                sharded.set_custom_reduce_scatter(_Timed("reduce_scatter"))  # type: ignore[arg-type]

    def micro_batches_to_run(self, own: int) -> int:
        """Every pass gathers weights, so all ranks must run equally many."""
        return int(self.world.max(torch.tensor(max(own, 1))))

    def release_gathered(self) -> None:
        for unit in self._units:
            unit.reshard()

    def lend_weights(self, use: Callable[[Mapping[str, Tensor]], None], task: str) -> None:
        """The other ranks serve rank 0 one tensor at a time, until it asks for none."""
        self.release_gathered()
        shards = self.loss.state_dict()

        def ask(name: str | None) -> str | None:
            self.world.meet(task)
            return self.world.gather(name)[0]

        if self.world.is_main:
            use(LazyWeights(shards, lambda name: whole(shards[str(ask(name))]).cpu()))
            ask(None)
        else:
            while wanted := ask(None):
                whole(shards[wanted])

    @torch.no_grad()
    def _fill_shards(self) -> None:
        buffers = dict(self.loss.named_buffers())
        self.loss.to_empty(device=self.world.device)
        for name, buffer in self.loss.named_buffers():
            buffer.copy_(buffers[name])
        for name, parameter in self.loss.named_parameters():
            local_part(parameter).copy_(self.loss.initial_rows(name, own_rows(parameter, self.world)))


def _keep_weights_off_the_heap() -> None:
    """Between activations, each layer's freed weights would leave a hole that glibc neither reuses nor gives back."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _MAPPED_FROM_BYTES)


class _Timed:
    """One of FSDP's collectives, traced as waiting so that it does not pass for compute."""

    def __init__(self, kind: str) -> None:
        # torch 2.13 renamed both.
        older = {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}[kind]
        self._collective = getattr(dist, f"{kind}_single", None) or getattr(dist, older)

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        with scope("wait"):
            return self._collective(output_tensor, input_tensor, **options)

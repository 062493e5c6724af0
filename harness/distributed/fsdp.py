"""FSDP2 and HSDP. A module that is built on the meta device is never materialised in full on any rank."""

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

from harness.distributed.bf16_weights import own_parameters
from harness.distributed.device import is_simulated
from harness.distributed.parallel import M, Parallel
from harness.distributed.tensors import LazyWeights, full_tensor, local_part, local_rows
from harness.distributed.waits import tracing_fsdp_streams
from harness.distributed.world import World
from harness.trace import scope

_M_MMAP_THRESHOLD, _MAPPED_FROM_BYTES = -3, 2**20
# Inputs keep their dtype, as they do under DDP: a residual stream or a rotary angle may be float32 on purpose.
_BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)


class FsdpParallel(Parallel[M]):
    is_sharded = needs_equal_passes = True

    def __init__(
        self,
        module: M,
        world: World,
        units: Sequence[nn.Module],  # submodules that are gathered one at a time
        initial_rows: Callable[[str, slice], Tensor],  # of a parameter that is on the meta device
        bf16_modules: Sequence[nn.Module] = (),
        shard_size: int | None = None,  # HSDP, if it is below the number of ranks
    ) -> None:
        super().__init__(module, world)
        if world.device.type == "cpu" and not is_simulated():
            _mmap_large_allocations()
        mesh, in_bf16 = world.shard_mesh(shard_size), {part for each in bf16_modules for part in each.modules()}
        for unit in list[nn.Module]([*units, module]):
            is_bf16 = all(owner in in_bf16 for owner, _ in own_parameters(unit, units)) and bool(in_bf16)
            fully_shard(unit, mesh=mesh, mp_policy=_BF16 if is_bf16 else MixedPrecisionPolicy())
        if any(parameter.is_meta for parameter in module.parameters()):
            self._fill_shards(initial_rows)
        self._units = [each for each in module.modules() if isinstance(each, FSDPModule)]
        for unit in self._units:
            for name in _forward_methods(type(unit)):
                _gather_for(unit, name)
        self._has_replicas, self._reduce_scatter = mesh.ndim > 1, _TracedCollective("reduce_scatter")
        if world.device.type == "cpu":  # elsewhere these run on side streams, and `computing` traces the waits
            for sharded in self._units:
                sharded.set_custom_all_gather(_TracedCollective("all_gather"))  # type: ignore[arg-type]
                sharded.set_custom_reduce_scatter(self._reduce_scatter)  # type: ignore[arg-type]
                if self._has_replicas:
                    sharded.set_all_reduce_hook(self._reduce_scatter.end_wait)

    def computing(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.world.device.type == "cpu" else tracing_fsdp_streams()

    @contextmanager
    def _reducing(self, *, last: bool) -> Iterator[None]:
        """HSDP reduces within a group in every pass, but across groups, over the slower links, only in the last."""
        if self._has_replicas:
            for unit in self._units:
                unit.set_requires_all_reduce(last, recurse=False)
        self._reduce_scatter.precedes_all_reduce = last and self._has_replicas
        with self._reduce_scatter.waiting:
            yield

    def reshard(self) -> None:
        for unit in self._units:
            unit.reshard()

    def with_full_state_dict(self, use: Callable[[Mapping[str, Tensor]], None], task: str) -> None:
        """Rank 0 names one tensor at a time, and all ranks gather it. None ends the exchange."""
        self.reshard()
        shards = self.module.state_dict()

        def ask(name: str | None) -> str | None:
            self.world.barrier(task)
            return self.world.broadcast(name)

        if self.world.is_main:
            use(LazyWeights(shards, lambda name: full_tensor(shards[str(ask(name))]).cpu()))
            ask(None)
        else:
            while wanted := ask(None):
                full_tensor(shards[wanted])

    @torch.no_grad()
    def _fill_shards(self, initial_rows: Callable[[str, slice], Tensor]) -> None:
        """Whatever was not on the meta device keeps its value."""
        real = {name: local_part(each.detach()) for name, each in self._tensors() if not each.is_meta}
        self.module.to_empty(device=self.world.device)
        for name, tensor in self._tensors():
            local_part(tensor).copy_(real.pop(name) if name in real else initial_rows(name, local_rows(tensor)))

    def _tensors(self) -> list[tuple[str, Tensor]]:
        return [*self.module.named_parameters(), *self.module.named_buffers()]


def _forward_methods(kind: type) -> set[str]:
    """An override of one is one too."""
    return {
        name for base in kind.__mro__ for name, member in vars(base).items() if hasattr(member, "is_forward_method")
    }


def _gather_for(unit: nn.Module, name: str) -> None:
    """FSDP sees one more argument, since on an accelerator torch 2.11 fails on a call that has none."""
    method = getattr(unit, name)
    setattr(unit, name, lambda _, *arguments, **options: method(*arguments, **options))
    register_fsdp_forward_method(unit, name)
    setattr(unit, name, partial(getattr(unit, name), None))


def _mmap_large_allocations() -> None:
    """Otherwise each layer's freed weights fragment glibc's heap, and the memory is neither reused nor released."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _MAPPED_FROM_BYTES)


class _TracedCollective:
    """One of FSDP's collectives, traced as waiting so that it is not counted as compute."""

    def __init__(self, kind: str) -> None:
        # torch 2.13 renamed both.
        older = {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}[kind]
        self._collective = getattr(dist, f"{kind}_single", None) or getattr(dist, older)
        self.precedes_all_reduce = False  # HSDP's, which cannot be replaced: the wait then lasts until its hook
        self.waiting = ExitStack()

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        if self.precedes_all_reduce:
            self.waiting.enter_context(scope("wait"))
        with scope("wait"):
            return self._collective(output_tensor, input_tensor, **options)

    def end_wait(self, _: Tensor) -> None:
        self.waiting.close()

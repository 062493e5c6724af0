"""How a module is spread over ranks. The training loop sees only `Parallel`."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from harness.distributed.bf16_weights import Bf16Weights
from harness.distributed.device import is_cpu
from harness.distributed.tensors import LazyWeights, local_part
from harness.distributed.world import World
from harness.errors import UserError
from harness.trace import scope

M = TypeVar("M", bound=nn.Module)
F = TypeVar("F", bound=Callable[..., Any])


def forward_method(method: F) -> F:
    """FSDP gathers the weights of a loss or a shard unit for this method, as for `forward`. All ranks must call it."""
    vars(method)["is_forward_method"] = True
    return method


class Parallel(Generic[M]):
    """The base class, for a single rank."""

    is_sharded = False
    needs_equal_passes = False  # on all ranks, as when every pass gathers the weights of some model
    keeps_gradients = False  # whether they are to be zeroed between steps, and not freed

    def __init__(self, module: M, world: World, bf16_modules: Sequence[nn.Module] = ()) -> None:
        self.module = module
        self.world = world
        self.wrapped: nn.Module = module  # the one to call
        self._bf16_weights = Bf16Weights(bf16_modules)
        # DDP and FSDP average gradients over ranks, and we want their sum. Only a power of two can scale the loss
        # without changing how bfloat16 rounds; for any other count the float32 gradients are scaled at the end.
        self._loss_scale = world.dp_size if world.dp_size.bit_count() == 1 else 1

    def micro_batches_to_run(self, own: int) -> int:
        return int(self.world.max(torch.tensor(max(own, 1)))) if self.needs_equal_passes else max(own, 1)

    def computing(self) -> AbstractContextManager[Any]:
        """Spans any call of the module that computes with its weights."""
        return self._bf16_weights.applied()

    @contextmanager
    def micro_batch(self, *, last: bool) -> Iterator[None]:
        """Spans the forward and backward pass of one micro-batch. After the last, gradients are sums over ranks."""
        with self._reducing(last=last), self.computing():
            yield
        if last and self._loss_scale != self.world.dp_size:
            gradients = [local_part(weight.grad) for weight in self.module.parameters() if weight.grad is not None]
            if gradients and torch.is_grad_enabled():
                torch._foreach_mul_(gradients, self.world.dp_size)

    def backward(self, loss: Tensor) -> None:
        (loss * self._loss_scale).backward()

    def _reducing(self, *, last: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    def reshard(self) -> None:
        """Make the modules hold the parameters that the optimiser updates."""

    def with_full_state_dict(self, use: Callable[[Mapping[str, Tensor]], None], task: str) -> None:
        """Every rank must call. On rank 0, `use` gets the full `state_dict`, copied to the host as it is read."""
        if self.world.is_main:
            weights = self.module.state_dict()
            use(LazyWeights(weights, lambda name: weights[name].cpu()))
        self.world.barrier(task)


class DdpParallel(Parallel[M]):
    """Ranks may run different numbers of micro-batches, as gradients are reduced only in the last."""

    def __init__(self, module: M, world: World, bf16_modules: Sequence[nn.Module] = ()) -> None:
        super().__init__(module, world, bf16_modules)
        # DDP's buckets stay allocated, so freed gradients would accumulate beside them. A CPU saves the time instead.
        self.keeps_gradients = not is_cpu(world.device)
        # Syncing buffers would be a collective in every forward pass. torch 2.13 renamed the switch.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        no_buffer_sync: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        self.wrapped = self._ddp = DistributedDataParallel(
            module, process_group=world.dp_group, gradient_as_bucket_view=True, **no_buffer_sync
        )
        self._gradients = _GradientHooks(module)

    def _reducing(self, *, last: bool) -> AbstractContextManager[Any]:
        self._gradients.pending = set(self._gradients.names) if last else set()
        return nullcontext() if last else self._ddp.no_sync()

    def backward(self, loss: Tensor) -> None:
        with self._gradients.waiting:
            super().backward(loss)
        if self._gradients.pending:
            raise UserError(
                f"The loss gave no gradient to {', '.join(sorted(self._gradients.pending))} on rank "
                f"{self.world.rank}, so its peers would wait for ever. Use every trainable parameter in every "
                "forward pass, at weight 0 if need be, or freeze it."
            )


class _GradientHooks:
    """Traces the rest of `backward()` as `wait` once the last gradient is in, since DDP then only waits for peers.

    The parameters' hooks refer to this object, so it must not refer to DDP: that cycle could never be collected.
    """

    def __init__(self, module: nn.Module) -> None:
        self.names = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
        self.pending: set[str] = set()
        self.waiting = ExitStack()
        for name in self.names:
            module.get_parameter(name).register_post_accumulate_grad_hook(partial(self._on_gradient, name))

    def _on_gradient(self, name: str, _: Tensor) -> None:
        if name in self.pending:
            self.pending.remove(name)
            if not self.pending:
                self.waiting.enter_context(scope("wait"))

"""How a module is spread over ranks. The training loop sees only `Parallel`."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Generic, TypeVar

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from harness.distributed.tensors import LazyWeights
from harness.distributed.world import World
from harness.errors import UserError
from harness.trace import scope

M = TypeVar("M", bound=nn.Module)


class Parallel(Generic[M]):
    """The base class, for a single rank."""

    is_sharded = False

    def __init__(self, module: M, world: World) -> None:
        self.module = module
        self.world = world
        self.wrapped: nn.Module = module  # the one to call

    def micro_batches_to_run(self, own: int) -> int:
        return max(own, 1)

    def micro_batch(self, *, last: bool) -> AbstractContextManager[Any]:
        """Spans the forward and backward pass of one micro-batch."""
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        (loss * self.world.dp_size).backward()  # DDP and FSDP average gradients over ranks, and we want their sum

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

    def __init__(self, module: M, world: World) -> None:
        super().__init__(module, world)
        # Syncing buffers would be a collective in every forward pass. torch 2.13 renamed the switch.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        no_buffer_sync: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        self.wrapped = self._ddp = DistributedDataParallel(
            module, process_group=world.dp_group, gradient_as_bucket_view=True, **no_buffer_sync
        )
        self._gradients = _GradientHooks(module)

    @contextmanager
    def micro_batch(self, *, last: bool) -> Iterator[None]:
        self._gradients.pending = set(self._gradients.names) if last else set()
        with nullcontext() if last else self._ddp.no_sync():
            yield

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

"""How a loss is spread over ranks. The loop sees only `Parallel`."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from harness.engine.loss import AnyLoss, Output
from harness.engine.weights import LazyWeights
from harness.errors import UserError
from harness.trace import scope
from harness.world import World


class Parallel:
    """One rank, with nothing to share."""

    is_sharded = False

    def __init__(self, loss: AnyLoss, world: World) -> None:
        self.loss = loss
        self.world = world
        self._module: nn.Module = loss

    def micro_batches_to_run(self, own: int) -> int:
        return max(own, 1)

    def micro_batch(self, *, last: bool) -> AbstractContextManager[Any]:
        """Spans the forward and backward pass of one micro-batch."""
        return nullcontext()

    def forward(self, inputs: Any) -> Output:
        return self._module(inputs)

    def backward(self, loss: Tensor) -> None:
        (loss * self.world.size).backward()  # DDP and FSDP average over ranks what must be summed

    def release_gathered(self) -> None:
        """Make the modules hold the parameters that the optimiser updates."""

    def lend_weights(self, use: Callable[[Mapping[str, Tensor]], None], task: str) -> None:
        """Every rank must call. On rank 0, `use` gets the whole `state_dict`, brought to the host as it reads."""
        if self.world.is_main:
            weights = self.loss.state_dict()
            use(LazyWeights(weights, lambda name: weights[name].cpu()))
        self.world.meet(task)


class Replicated(Parallel):
    """DDP. Ranks may run different numbers of micro-batches, as gradients are reduced only in the last."""

    def __init__(self, loss: AnyLoss, world: World) -> None:
        super().__init__(loss, world)
        # Syncing buffers would be a collective in every forward pass. torch 2.13 renamed the switch.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        no_buffer_sync: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        self._module = self._ddp = DistributedDataParallel(loss, gradient_as_bucket_view=True, **no_buffer_sync)
        self._gradients = _GradientWatch(loss)

    @contextmanager
    def micro_batch(self, *, last: bool) -> Iterator[None]:
        self._gradients.awaited = set(self._gradients.names) if last else set()
        with nullcontext() if last else self._ddp.no_sync():
            yield

    def backward(self, loss: Tensor) -> None:
        with self._gradients.waiting:
            super().backward(loss)
        if self._gradients.awaited:
            raise UserError(
                f"The loss gave no gradient to {', '.join(sorted(self._gradients.awaited))} on rank "
                f"{self.world.rank}, so its peers would wait for ever. Use every trainable parameter in every "
                "forward pass, at weight 0 if need be, or freeze it."
            )


class _GradientWatch:
    """Once the last gradient is in, the rest of `backward()` is waiting for the other ranks.

    The parameters' hooks hold it, so it must not hold DDP: no collector could free that cycle after the job.
    """

    def __init__(self, loss: AnyLoss) -> None:
        self.names = [name for name, parameter in loss.named_parameters() if parameter.requires_grad]
        self.awaited: set[str] = set()
        self.waiting = ExitStack()
        for name in self.names:
            loss.get_parameter(name).register_post_accumulate_grad_hook(partial(self._on_gradient, name))

    def _on_gradient(self, name: str, _: Tensor) -> None:
        if name in self.awaited:
            self.awaited.remove(name)
            if not self.awaited:
                self.waiting.enter_context(scope("wait"))


def parallelize(loss: AnyLoss, kind: str, world: World) -> Parallel:
    parallel: Parallel
    if world.size == 1:
        parallel = Parallel(loss.to(world.device), world)
    elif kind == "ddp":
        parallel = Replicated(loss.to(world.device), world)
    else:
        from harness.engine.sharded import Sharded  # FSDP takes seconds to import

        parallel = Sharded(loss, world)
    with torch.no_grad():
        loss.start()
    parallel.release_gathered()
    return parallel

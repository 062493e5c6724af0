"""Traces waiting for other ranks as `wait`, where it happens in code that opens no scope: FSDP's, or a user's."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from harness.trace import scope

_COLLECTIVES = (
    *("all_gather", "all_gather_into_tensor", "all_gather_object", "all_gather_single", "all_reduce", "all_to_all"),
    *("all_to_all_single", "barrier", "broadcast", "broadcast_object_list", "gather", "gather_object", "reduce"),
    *("reduce_scatter", "reduce_scatter_single", "reduce_scatter_tensor", "scatter"),
    "_broadcast_coalesced",  # DDP's, of buffers before a forward pass
)
# On an accelerator FSDP's collectives run on side streams. These make the computing stream wait for them.
_FSDP_STREAM_WAITS = ("wait_for_unshard", "post_backward", "finalize_backward")


@contextmanager
def tracing_fsdp_streams() -> Iterator[None]:
    """The copies into and out of FSDP's buffers count as waiting too."""
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    with _traced(FSDPParamGroup, _FSDP_STREAM_WAITS):
        yield


@contextmanager
def tracing_collectives(model: nn.Module | None) -> Iterator[None]:
    """Those of `torch.distributed` in this thread or its backward pass, and DDP's and FSDP2's for `model`."""
    parameters = [each for each in model.parameters() if each.requires_grad] if model is not None else []
    with ExitStack() as stack:
        stack.enter_context(_traced(dist, [name for name in _COLLECTIVES if hasattr(dist, name)]))
        if any(hasattr(each, "device_mesh") for each in parameters):
            stack.enter_context(tracing_fsdp_streams())
        else:
            timer = stack.enter_context(_AllReduceTimer())
            for parameter in parameters:
                stack.enter_context(parameter.register_post_accumulate_grad_hook(timer.on_gradient))
        yield


@contextmanager
def _traced(owner: Any, names: Sequence[str]) -> Iterator[None]:
    thread, originals = threading.get_ident(), {name: getattr(owner, name) for name in names}

    def traced(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            if torch.compiler.is_compiling() or (threading.get_ident() != thread and not in_backward()):
                return function(*arguments, **options)
            with scope("wait"):
                return function(*arguments, **options)

        return call

    for name, function in originals.items():
        setattr(owner, name, traced(function))
    try:
        yield
    finally:
        for name, function in originals.items():
            setattr(owner, name, function)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class _AllReduceTimer(ExitStack):
    """Times the end of `backward()`, where DDP waits for its all-reduce, as `wait`.

    Autograd runs queued callbacks in order after the graph. The first gradient queues `_wait` ahead of DDP's
    callback, and `_wait` queues `close` behind it.
    """

    _graph_task_id = -1

    def on_gradient(self, _: Tensor) -> None:
        if self._graph_task_id != (current := torch._C._current_graph_task_id()):
            self._graph_task_id = current
            torch.autograd.Variable._execution_engine.queue_callback(self._wait)

    def _wait(self) -> None:
        self.enter_context(scope("wait"))
        torch.autograd.Variable._execution_engine.queue_callback(self.close)

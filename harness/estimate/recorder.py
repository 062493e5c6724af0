"""Counts a step's operators, FLOPs, collectives and host syncs, and hands every new tensor to the memory tracker."""

import sysconfig
import traceback
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import DynamicOutputShapeException
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type
from torch.utils.flop_counter import flop_registry

from harness.diag.operators import tensors_in
from harness.distributed.device import FUSED
from harness.errors import UserError
from harness.estimate.memory import MemoryTracker
from harness.trace import Listener

aten = torch.ops.aten
_MAX_SYNCS = 5000
_COLLECTIVES = {
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "alltoall": "all_to_all",
}
_LAUNCH_NOTHING = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view, aten.lift_fresh)
_NOT_THE_CAUSE = (
    str(Path(torch.__file__).parent),
    str(Path(__file__).parent),
    sysconfig.get_path("stdlib") + "/contextlib",
)


@dataclass
class StepPart:
    """A step's `prepare`, one micro-batch, or its update."""

    counts: Counter[str] = field(default_factory=Counter)  # operators and flops
    collective_bytes: Counter[str] = field(default_factory=Counter)
    host_syncs: Counter[str] = field(default_factory=Counter)  # by line


class StepRecorder(TorchDispatchMode, Listener):
    def __init__(self, memory: MemoryTracker) -> None:
        super().__init__()
        self.sections = [StepPart()]
        self._memory, self._fused = memory, False
        # A check that reads the device is taken to find the usual case: `all()` true, and `any()` false.
        self._last_op: object = None

    def enter(self, name: str) -> None:
        if name in ("prepare", "forward", "optimizer"):
            self.sections.append(StepPart())
        elif name == "backward":
            self._memory.relabel("temporaries", "activations")
        elif name == FUSED:
            self.sections[-1].counts["operators"] += 1
            self._fused = True

    def exit(self, name: str) -> None:
        self._fused &= name != FUSED

    def host_sync(self) -> None:
        line, syncs = _calling_line(), self.sections[-1].host_syncs
        syncs[line] += 1
        if syncs[line] > _MAX_SYNCS:
            raise UserError(
                f"The step cannot be estimated: {line} reads the device in a loop that may never end without values. "
                "Give the loop a fixed length."
            )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_traceable_wrapper_subclass_type, types)):
            return NotImplemented  # DTensor then dispatches its local operators and collectives to this mode
        if func is aten._local_scalar_dense.default and getattr(args[0], "constant", None) is None:
            self.host_sync()
            return self._last_op is aten.all if args[0].dtype == torch.bool else 1
        try:
            result = func(*args, **(kwargs or {}))
        except DynamicOutputShapeException as error:
            raise UserError(
                f"The step cannot be estimated: at {_calling_line()}, the shape of the result of {func} depends on "
                "values on the device. That is also a host sync. Find such indices on the host, in `prepare`."
            ) from error
        if func.namespace in ("prim", "profiler") or func.is_view or self._fused:
            return result
        self._memory.track(result)
        self._last_op = func.overloadpacket
        section = self.sections[-1]
        section.counts["operators"] += func.overloadpacket not in _LAUNCH_NOTHING
        section.counts["flops"] += _flops(func, args, kwargs or {}, result)
        if "c10d" in func.namespace:
            name = func.overloadpacket.__name__.replace("_", "")
            for kind in (kind for start, kind in _COLLECTIVES.items() if name.startswith(start)):
                operands = tensors_in([args, result], fake=True)
                section.collective_bytes[kind] += max((tensor.nbytes for tensor in operands), default=0)
        return result


def _calling_line() -> str:
    frame = next(each for each in reversed(traceback.extract_stack()) if not each.filename.startswith(_NOT_THE_CAUSE))
    path = frame.filename.rpartition("site-packages/")[2].removeprefix(f"{Path(__file__).parents[2]}/")
    return f"{path}:{frame.lineno} in {frame.name}"


def _flops(func: Any, args: Any, kwargs: Any, result: Any) -> int:
    """Of matrix products. As in torch's counter, attention is not halved for causality."""
    name = func.overloadpacket.__name__
    if (name.endswith("_backward") and "attention" in name) or name == "_varlen_attn_backward":
        args = args[0][1:] + list(args[1:]) if isinstance(args[0], list) else args[1:]
        return 5 * _attention_flops(args) // 2
    if "attention" in name or name == "_varlen_attn":
        return _attention_flops(args)
    formula = flop_registry.get(aten.addmm if name == "addmm_" else func.overloadpacket)
    options = {key: value for key, value in kwargs.items() if key != "out"}
    return formula(*args, **options, out_val=result) if formula else 0


def _attention_flops(args: Any) -> int:
    """torch has no formula for a CPU's kernel. A variable-length call's first integer is its longest document."""
    query, key = args[:2]
    keys = key.shape[2] if query.ndim == 4 else next(each for each in args if isinstance(each, int))
    return 4 * query.numel() * keys

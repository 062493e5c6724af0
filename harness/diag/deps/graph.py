"""Builds the graph of a step, one operator at a time.

Tensors are identified by storage and write count, so views and in-place updates create edges. As a side effect,
so do disjoint slices of one buffer, such as the gradients in a DDP bucket.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from harness.diag.operators import OperatorCall, OperatorRecorder, tensors_in
from harness.diag.scope_tracker import ScopeTracker

_COLLECTIVE_LIBRARIES = ("c10d", "_c10d_functional")
_NOT_COLLECTIVES = ("wait_tensor", "_wrap_tensor_autograd", "check_for_nan")
_READ_ONLY_COLLECTIVES = ("send", "barrier", "monitored_barrier_")
_OVERWRITE = ("copy_", "zero_", "fill_")


@dataclass
class _Buffer:
    number: int
    reference: StorageWeakRef  # stops the storage's address from being reused, without keeping its memory
    name: str | None = None
    version: int = 0
    tensor_id: int | None = None  # of this version; None until a task uses it
    writer: int | None = None
    readers: list[int] = field(default_factory=list)  # since that write


class GraphBuilder(OperatorRecorder):
    """Ids are assigned in order of first appearance, so the graphs of two runs can be diffed."""

    def __init__(self, tracker: ScopeTracker) -> None:
        self._tracker = tracker
        self.tasks: list[dict[str, Any]] = []
        self.tensors: list[dict[str, Any]] = []
        self.edges: list[dict[str, Any]] = []
        self.collectives: list[dict[str, Any]] = []
        self._buffers: dict[int, _Buffer] = {}

    def label(self, tensor: Tensor, name: str) -> None:
        for local in tensors_in(tensor):
            self._buffer(local).name = name

    def after(self, call: OperatorCall) -> None:
        uses = list(_arguments(call))
        given = {_storage_id(tensor) for _, _, tensor in uses}
        results = list(tensors_in(call.result))
        uses += [(None, "out", tensor) for tensor in results if _storage_id(tensor) not in given]
        collective = _is_collective(call.operator)
        is_view = results and all(direction == "in" for _, direction, _ in uses)
        if not collective and (is_view or not uses or _is_inplace_view(call.operator)):
            return

        task, path = len(self.tasks), self._tracker.current_path()
        for index, direction, tensor in uses:
            self._add_edges(task, index, direction, tensor)
        self.tasks.append(
            {
                "task_id": task,
                "op": str(call.operator).removesuffix(".default"),
                "phase": path[1].name if len(path) > 1 else "other",
                "module": next((frame.name for frame in reversed(path) if frame.is_module), None),
                "scope": [frame.name for frame in path[1:]],
                "dur_ns": call.dur_ns,
                "args": self._record_uses(task, uses),
            }
        )
        if collective:
            buffers = [f"{_dtype(tensor)}{list(tensor.shape)}" for index, _, tensor in uses if index is not None]
            self.collectives.append({"task_id": task, "call": f"{self.tasks[-1]['op']}({', '.join(buffers)})"})

    def _add_edges(self, task: int, index: int | None, direction: str, tensor: Tensor) -> None:
        buffer = self._buffer(tensor)
        earlier = [(reader, "write-after-read") for reader in buffer.readers] if direction != "in" else []
        if buffer.writer is not None:
            earlier.append((buffer.writer, "write-after-write" if direction == "out" else "read-after-write"))
        self.edges += [
            {"pred": pred, "succ": task, "kind": kind, "arg": index, "tensor_id": buffer.tensor_id}
            for pred, kind in earlier
        ]

    def _record_uses(self, task: int, uses: list[tuple[int | None, str, Tensor]]) -> list[dict[str, Any]]:
        """Update each buffer's readers and writer, and describe the arguments. A written one has its new version."""
        args = []
        for index, direction, tensor in uses:
            buffer = self._buffer(tensor)
            if direction == "in":
                if buffer.writer != task and task not in buffer.readers[-1:]:
                    buffer.readers.append(task)
            elif buffer.writer != task:
                buffer.version += 1
                buffer.writer, buffer.readers, buffer.tensor_id = task, [], None
            if buffer.tensor_id is None:
                buffer.tensor_id = len(self.tensors)
                identity = {"tensor_id": buffer.tensor_id, "storage": buffer.number, "version": buffer.version}
                size = tensor.untyped_storage().nbytes()
                self.tensors.append({**identity, "dtype": _dtype(tensor), "bytes": size, "name": buffer.name})
            layout = {"dtype": _dtype(tensor), "shape": list(tensor.shape)}
            args.append({"index": index, "direction": direction, "tensor_id": buffer.tensor_id, **layout})
        return args

    def _buffer(self, tensor: Tensor) -> _Buffer:
        key = _storage_id(tensor)
        if key not in self._buffers:
            self._buffers[key] = _Buffer(len(self._buffers), StorageWeakRef(tensor.untyped_storage()))
        return self._buffers[key]


def _arguments(call: OperatorCall) -> Iterator[tuple[int | None, str, Tensor]]:
    schema = getattr(call.operator, "_schema", None)
    if schema is None:  # a higher-order operator, such as flex attention
        yield from ((index, "in", tensor) for index, value in enumerate(call.args) for tensor in tensors_in(value))
        return
    library, _, name = schema.name.partition("::")
    for index, argument in enumerate(schema.arguments):
        written = argument.alias_info is not None and argument.alias_info.is_write
        # These operators write arguments that their schemas do not mark as written.
        written |= library == "c10d" and index == 0 and name not in _READ_ONLY_COLLECTIVES
        written |= "batch_norm" in name and "backward" not in name and _updates_statistics(call, argument.name)
        direction = "in" if not written else "out" if argument.is_out or name in _OVERWRITE else "inout"
        value = call.args[index] if index < len(call.args) else call.kwargs.get(argument.name)
        yield from ((index, direction, tensor) for tensor in tensors_in(value))


def _updates_statistics(call: OperatorCall, argument: str) -> bool:
    given = dict(zip((each.name for each in call.operator._schema.arguments), call.args, strict=False))
    return argument in ("running_mean", "running_var") and bool(given.get("training"))


def _is_collective(operator: Any) -> bool:
    return operator.namespace in _COLLECTIVE_LIBRARIES and operator.__name__.split(".")[0] not in _NOT_COLLECTIVES


def _is_inplace_view(operator: Any) -> bool:
    """True for in-place views such as `t_`, whose schema marks a write although no data changes."""
    return any(tag.name == "inplace_view" for tag in getattr(operator, "tags", ()))


def _storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")

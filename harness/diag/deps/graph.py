"""Builds the graph of a step, one operator at a time.

Tensors are followed by storage and a count of writes, so views and in-place updates connect. So do disjoint slices
of one buffer, such as the gradients in a DDP bucket.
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
_WRITE_NOTHING = ("send", "barrier", "monitored_barrier_")
_OVERWRITE = ("copy_", "zero_", "fill_")


@dataclass
class _Buffer:
    number: int
    reference: StorageWeakRef  # keeps the storage's identity from being reused, but not its memory
    name: str | None = None
    version: int = 0
    tensor_id: int | None = None  # of this version, once a task has touched it
    writer: int | None = None
    readers: list[int] = field(default_factory=list)  # since that write


class GraphBuilder(OperatorRecorder):
    """Ids count first appearances, so the graphs of two runs can be diffed."""

    def __init__(self, tracker: ScopeTracker) -> None:
        self._tracker = tracker
        self.tasks: list[dict[str, Any]] = []
        self.tensors: list[dict[str, Any]] = []
        self.edges: list[dict[str, Any]] = []
        self.collectives: list[dict[str, Any]] = []
        self._buffers: dict[int, _Buffer] = {}

    def label(self, tensor: Tensor, name: str) -> None:
        for plain in tensors_in(tensor):
            self._buffer(plain).name = name

    def after(self, call: OperatorCall) -> None:
        uses = list(_arguments(call))
        given = {_identity(tensor) for _, _, tensor in uses}
        results = list(tensors_in(call.result))
        uses += [(None, "out", tensor) for tensor in results if _identity(tensor) not in given]
        collective = _is_collective(call.operator)
        is_view = results and all(direction == "in" for _, direction, _ in uses)
        if not collective and (is_view or not uses or _only_reshapes(call.operator)):
            return

        task, place = len(self.tasks), self._tracker.now()
        for index, direction, tensor in uses:
            self._depend(task, index, direction, tensor)
        self.tasks.append(
            {
                "task_id": task,
                "op": str(call.operator).removesuffix(".default"),
                "phase": place[1].name if len(place) > 1 else "other",
                "module": next((frame.name for frame in reversed(place) if frame.is_module), None),
                "scope": [frame.name for frame in place[1:]],
                "dur_ns": call.dur_ns,
                "args": self._touch(task, uses),
            }
        )
        if collective:
            buffers = [f"{_dtype(tensor)}{list(tensor.shape)}" for index, _, tensor in uses if index is not None]
            self.collectives.append({"task_id": task, "call": f"{self.tasks[-1]['op']}({', '.join(buffers)})"})

    def _depend(self, task: int, index: int | None, direction: str, tensor: Tensor) -> None:
        buffer = self._buffer(tensor)
        earlier = [(reader, "write-after-read") for reader in buffer.readers] if direction != "in" else []
        if buffer.writer is not None:
            earlier.append((buffer.writer, "write-after-write" if direction == "out" else "read-after-write"))
        self.edges += [
            {"pred": pred, "succ": task, "kind": kind, "arg": index, "tensor_id": buffer.tensor_id}
            for pred, kind in earlier
        ]

    def _touch(self, task: int, uses: list[tuple[int | None, str, Tensor]]) -> list[dict[str, Any]]:
        """A written argument is listed with the version that the task leaves behind."""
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
        key = _identity(tensor)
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
        # These schemas do not own up to what they write.
        written |= library == "c10d" and index == 0 and name not in _WRITE_NOTHING
        written |= "batch_norm" in name and "backward" not in name and _updates_statistics(call, argument.name)
        direction = "in" if not written else "out" if argument.is_out or name in _OVERWRITE else "inout"
        value = call.args[index] if index < len(call.args) else call.kwargs.get(argument.name)
        yield from ((index, direction, tensor) for tensor in tensors_in(value))


def _updates_statistics(call: OperatorCall, argument: str) -> bool:
    given = dict(zip((each.name for each in call.operator._schema.arguments), call.args, strict=False))
    return argument in ("running_mean", "running_var") and bool(given.get("training"))


def _is_collective(operator: Any) -> bool:
    return operator.namespace in _COLLECTIVE_LIBRARIES and operator.__name__.split(".")[0] not in _NOT_COLLECTIVES


def _only_reshapes(operator: Any) -> bool:
    """Such as `t_`, whose schema says that it writes."""
    return any(tag.name == "inplace_view" for tag in getattr(operator, "tags", ()))


def _identity(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")

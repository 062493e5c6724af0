"""Passes each operator call of a step to a recorder, with tensor subclasses unwrapped. Results are unchanged."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type

from harness.diag.diagnostic import Diagnostic


class OperatorCall(NamedTuple):
    operator: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Any
    dur_ns: int  # on the host


class OperatorRecorder:
    def before(self) -> None:
        """Called before each operator."""

    def after(self, call: OperatorCall) -> None:
        """Called after an operator returns."""

    def failing(self, error: Exception) -> None:
        """Called when an operator raises."""


class _RecordingMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, owner: Diagnostic, recorder: OperatorRecorder) -> None:
        super().__init__()
        self._owner, self._recorder = owner, recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # DTensor's shape propagation
            return func(*args, **kwargs)
        if any(map(is_traceable_wrapper_subclass_type, types)):
            return NotImplemented  # DTensor then dispatches its local operators and collectives to this mode
        self._owner.guarded(self._recorder.before)
        started = time.perf_counter_ns()
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self._owner.guarded(self._recorder.failing, error)
            raise
        self._owner.guarded(
            self._recorder.after, OperatorCall(func, args, kwargs, result, time.perf_counter_ns() - started)
        )
        return result


@contextmanager
def recording_operators(owner: Diagnostic, recorder: OperatorRecorder) -> Iterator[None]:
    """Compiled code runs eagerly inside. Without `set_stance`, it would stay eager for the rest of the run."""
    with torch.compiler.set_stance("force_eager"), _RecordingMode(owner, recorder):
        yield


def tensors_in(value: Any, *, fake: bool = False) -> Iterator[Tensor]:
    """The real tensors in `value`, or else the fake ones, looking inside lists and wrappers such as DTensor."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item, fake=fake)
    elif isinstance(value, Tensor):
        if is_traceable_wrapper_subclass_type(type(value)):
            parts, _ = value.__tensor_flatten__()  # type: ignore[attr-defined]
            yield from tensors_in([getattr(value, part) for part in parts], fake=fake)
        elif value.is_sparse:
            yield from (value._indices(), value._values())
        elif torch._C._has_storage(value) and not value.is_meta and hasattr(value, "fake_mode") == fake:
            yield value

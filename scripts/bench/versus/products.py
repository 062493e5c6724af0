"""A lower bound on the time of a pass: its matrix products, without attention, replayed back to back."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
_FIRST_FACTOR = {_aten.mm: 0, _aten.addmm: 1, _aten.addmm_: 1}  # its place among the arguments
Layout = tuple[tuple[int, ...], tuple[int, ...]]  # shape and strides


def products_of(work: Callable[[], object], device: torch.device) -> Callable[[], dict[str, Tensor]]:
    with _Recorder() as recorder:
        work()
    products = [
        (_operand(left, "left", device), _operand(right, "right", device), _result(left[0][0], right[0][1], device))
        for left, right in recorder.factors
    ]

    def replay() -> dict[str, Tensor]:
        for left, right, result in products:
            torch.mm(left, right, out=result)
        return {}

    return replay


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.factors: list[tuple[Layout, ...]] = []

    def __torch_dispatch__(self, operator: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        if (first := _FIRST_FACTOR.get(operator.overloadpacket)) is not None:
            self.factors.append(tuple((tuple(each.shape), each.stride()) for each in arguments[first : first + 2]))
        return operator(*arguments, **(options or {}))


@cache
def _operand(layout: Layout, _role: str, device: torch.device) -> Tensor:
    return torch.empty_strided(*layout, device=device).copy_(torch.randn(layout[0]))


@cache
def _result(rows: int, columns: int, device: torch.device) -> Tensor:
    return torch.zeros(rows, columns, device=device)

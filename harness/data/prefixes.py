"""Shared prefixes of documents, such as the two sides of a pair or chats with the same system prompt.

A causal model's state at a token depends only on the tokens up to it, so a shared prefix needs to run only once.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_MIN_SAVING = 0.02  # of the row; below this, gathering the states costs more than it saves


class SharedPrefixes(NamedTuple):
    distinct: Tensor  # [distinct]: the positions in the row that the model runs
    origin: Tensor  # [row]: for each position, the entry of `distinct` that has its state


def shared_prefixes(documents: Sequence[NDArray[np.int64]]) -> SharedPrefixes | None:
    """For documents concatenated in this order. None if too little is shared."""
    starts = np.cumsum([0, *map(len, documents)])
    first_copy = np.arange(starts[-1])
    # In sorted order, a document's longest common prefix with any earlier one is with its predecessor.
    order = sorted(range(len(documents)), key=lambda number: documents[number].tobytes())
    for before, after in itertools.pairwise(order):
        common = _common_length(documents[before], documents[after])
        first_copy[starts[after] : starts[after] + common] = first_copy[starts[before] : starts[before] + common]
    distinct, origin = np.unique(first_copy, return_inverse=True)
    if len(distinct) > (1 - _MIN_SAVING) * len(first_copy):
        return None
    return SharedPrefixes(torch.from_numpy(distinct), torch.from_numpy(origin))


def repeat_rows(states: Tensor, origin: Tensor) -> Tensor:
    """states[origin]. Backward sums in float32 at least: in bfloat16 it would round, and an NPU may lack it."""
    return states.index_select(0, origin) if states.itemsize >= 4 else _RepeatRows.apply(states, origin)


class _RepeatRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, origin: Tensor) -> Tensor:
        ctx.save_for_backward(origin)
        ctx.shape = states.shape
        return states.index_select(0, origin)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        total = upstream.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, ctx.saved_tensors[0], upstream.float()).to(upstream.dtype), None


def _common_length(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())

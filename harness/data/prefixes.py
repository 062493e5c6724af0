"""Documents that begin alike, such as the two sides of a pair or chats under one system prompt.

A causal model's state at a token depends only on the tokens up to it, so a common beginning needs to run only once.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_LEAST_SAVING = 0.02  # of the row; below it, copying the states about costs more than it saves


class SharedPrefixes(NamedTuple):
    distinct: Tensor  # [distinct]: the places in the row that the model runs
    origin: Tensor  # [row]: for each place, the entry of `distinct` that has its state


def shared_prefixes(documents: Sequence[NDArray[np.int64]]) -> SharedPrefixes | None:
    """Of documents laid end to end. None if too little is shared."""
    starts = np.cumsum([0, *map(len, documents)])
    twin = np.arange(starts[-1])
    # In sorted order, no earlier document shares more with one than the one just before it does.
    order = sorted(range(len(documents)), key=lambda number: documents[number].tobytes())
    for before, after in itertools.pairwise(order):
        common = _common_length(documents[before], documents[after])
        twin[starts[after] : starts[after] + common] = twin[starts[before] : starts[before] + common]
    distinct, origin = np.unique(twin, return_inverse=True)
    if len(distinct) > (1 - _LEAST_SAVING) * len(twin):
        return None
    return SharedPrefixes(torch.from_numpy(distinct), torch.from_numpy(origin))


def _common_length(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())

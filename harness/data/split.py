"""Chooses the evaluation examples. The choice ignores `seed`, so all jobs of a sweep use the same ones."""

import numpy as np
from numpy.typing import NDArray


def held_out(opens_group: NDArray[np.bool_], fraction: float, cap: int | None) -> NDArray[np.bool_]:
    """A mask over whole groups: about `fraction` of the examples, at least one group, and never all of them."""
    starts = np.flatnonzero(opens_group)
    sizes = np.diff(starts, append=len(opens_group))
    chosen = np.zeros(len(starts), np.bool_)
    if fraction > 0:
        wanted = min(round(fraction * len(opens_group)), cap or len(opens_group))
        candidates = _shuffled(len(starts))[: min(max(wanted, 1), len(starts) - 1)]
        fitting = np.searchsorted(sizes[candidates].cumsum(), wanted, side="right")
        chosen[candidates[: max(fitting, 1)]] = True
    return np.repeat(chosen, sizes)


def sample(count: int, cap: int | None) -> NDArray[np.int64]:
    return np.sort(_shuffled(count)[:cap])


def _shuffled(count: int) -> NDArray[np.int64]:
    # Unlike Generator's, the stream of RandomState is the same in every release of numpy.
    return np.random.RandomState(0).permutation(count)

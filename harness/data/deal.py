"""Which rank takes each of a step's examples: a pure function of their lengths and the ranks' shares."""

import heapq
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Shares = Sequence[float] | None  # one per rank, on any scale; None is equal

_MAX_SWAPS = 64  # per step, so that assignment stays fast on thousands of ranks
_BALANCE_TOLERANCE = 1.005  # the largest load over the mean load, each divided by its share


class ShareSchedule:
    """The ranks' shares at each step. All ranks must make the same changes, before a loader reaches their step."""

    def __init__(self) -> None:
        self._changes: list[tuple[int, Shares]] = []

    def set(self, first_step: int, shares: Shares) -> None:
        """It replaces what was set for later steps. The list is a new one, since the loader's thread reads it."""
        earlier = [change for change in self._changes if change[0] < first_step]
        self._changes = [*earlier, (first_step, shares if shares and min(shares) < max(shares) else None)]

    def at(self, step: int) -> Shares:
        return next((shares for first, shares in reversed(self._changes) if first <= step), None)


def deal(
    positions: NDArray[np.int64], lengths: NDArray[np.int64], ranks: int, shares: Shares = None
) -> list[list[int]]:
    """Longest first, each to the rank that is furthest below its share. Then swaps even out load over share."""
    costs = lengths[positions]
    order = np.lexsort((positions, -costs))
    positions, costs = positions[order], costs[order]
    weights = np.ones(ranks) if shares is None else np.array(shares, np.float64)
    targets = np.zeros(ranks) if shares is None else weights * costs.sum() / weights.sum()
    assigned: list[list[int]] = [[] for _ in range(ranks)]  # of indices into the sorted arrays
    takers = np.flatnonzero(weights).tolist()
    surplus = sorted(zip((-targets[takers]).tolist(), takers, strict=True))
    for item, cost in enumerate(costs.tolist()):
        load, rank = surplus[0]
        assigned[rank].append(item)
        heapq.heapreplace(surplus, (load + cost, rank))
    if shares is None:
        _balance(assigned, costs, weights, _MAX_SWAPS)
    else:  # each rank gets an item of no cost, so that a swap can also be a move
        free, costs = len(costs), np.append(costs, 0)
        for rank in takers:
            assigned[rank].append(free)
        reduced = int((weights < weights.max()).sum())
        _balance([assigned[rank] for rank in takers], costs, weights[takers], _MAX_SWAPS + 2 * reduced)
        assigned = [[item for item in items if item != free] for items in assigned]
    return [positions[sorted(items)].tolist() for items in assigned]


def _balance(assigned: list[list[int]], costs: NDArray[np.int64], weights: NDArray[np.float64], swaps: int) -> None:
    """Swap examples between the ranks that would finish last and first, while that ends the step sooner."""
    loads = np.array([costs[items].sum() for items in assigned])
    enough = _BALANCE_TOLERANCE * (loads.sum() / weights.sum())
    for _ in range(swaps):
        finish = loads / weights
        heavy = int(finish.argmax())
        room = finish[heavy] * weights - loads  # what each could take and still finish no later
        light = int(room.argmax())
        if finish[heavy] <= enough or not assigned[light]:
            return
        ideal = room[light] * weights[heavy] / (weights[heavy] + weights[light])  # both would then finish together
        moved = costs[assigned[heavy], None] - costs[assigned[light]]
        later = np.maximum((ideal - moved) / weights[heavy], (moved - ideal) / weights[light])
        give, take = divmod(int(later.argmin()), len(assigned[light]))
        if not 0 < moved[give, take] < room[light]:
            return
        assigned[heavy][give], assigned[light][take] = assigned[light][take], assigned[heavy][give]
        loads[heavy] -= moved[give, take]
        loads[light] += moved[give, take]

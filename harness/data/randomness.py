"""Random streams keyed by example or step, never by rank, and the choice of held-out examples."""

import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


def keyed_rng(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    """The keys are hashed, not added, so seed 0 at epoch 1 is unrelated to seed 1 at epoch 0."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *keys)))


@dataclass(frozen=True)
class StepDraws:
    """A collator's random streams for one step: the same on any rank, new each epoch, fixed in evaluation."""

    seed: int
    epoch: int
    training: bool
    indices: tuple[int, ...]  # of the whole step, over all ranks
    number: int = 0  # of the step, from 1; 0 outside training

    def of_example(self, index: int, purpose: str) -> np.random.Generator:
        return keyed_rng(self.seed, purpose, int(self.training), self.epoch, index)

    def of_step(self, purpose: str) -> np.random.Generator:
        return self.of_example(self.indices[0], purpose)  # no other step of the epoch holds that example


def held_out(opens_group: NDArray[np.bool_], fraction: float, cap: int | None) -> NDArray[np.bool_]:
    """A mask over whole groups: about `fraction` of the examples, at least one group, and never all of them.

    The choice ignores `seed`, so that all jobs of a sweep evaluate on the same examples.
    """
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

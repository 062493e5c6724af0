"""Random streams keyed by example or step, never by rank."""

import zlib
from dataclasses import dataclass

import numpy as np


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

    def of_example(self, index: int, purpose: str) -> np.random.Generator:
        return keyed_rng(self.seed, purpose, int(self.training), self.epoch, index)

    def of_step(self, purpose: str) -> np.random.Generator:
        return self.of_example(self.indices[0], purpose)  # no other step of the epoch holds that example

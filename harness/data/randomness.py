"""Random streams that belong to a piece of work, never to a rank."""

import zlib

import numpy as np


def keyed_rng(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    """The keys are hashed, not added, so seed 0 at epoch 1 is unrelated to seed 1 at epoch 0."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *keys)))

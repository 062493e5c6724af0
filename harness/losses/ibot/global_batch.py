"""A summary of one step over all ranks, so that every rank runs the same collectives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.data.images.multicrop import CropBatch
from harness.distributed.world import World


@dataclass(frozen=True)
class GlobalBatchInfo:
    images: NDArray[np.int64]  # their indices, sorted, so that the order is the same on any layout
    has_masks: bool
    accumulates: bool  # some rank has several micro-batches
    world: World

    @classmethod
    def gather(cls, batches: Sequence[CropBatch], world: World) -> Self:
        shown = [index for batch in batches for index in batch.shown.tolist()]
        own = (shown, any(batch.masks.any() for batch in batches), len(batches) > 1)
        images, has_masks, accumulates = zip(*world.gather(own), strict=True)
        ordered = np.array(sorted(index for indices in images for index in indices), np.int64)
        return cls(ordered, any(has_masks), any(accumulates), world)

    def positions(self, batch: CropBatch) -> Tensor:
        return torch.from_numpy(self.images.searchsorted(batch.shown.numpy()))

    def pool(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """[crops, own images, width] -> [crops, all images, width] on every rank, without gradient."""
        full = tokens.new_zeros(len(tokens), len(self.images), tokens.shape[2], dtype=torch.float32)
        return self.world.sum(full.index_copy_(1, positions.to(tokens.device), tokens.detach().float()))

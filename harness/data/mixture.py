"""Several sources in one training set, each shown in an epoch as often as its weight says.

The set holds ceil(weight) copies of each source, and every copy of an example has an index of its own. So two copies
can meet in one step, and each draws its own anchors. An epoch takes a window of each source's copies, and the next
epoch goes on from there: at weight 0.5, two epochs show every example once.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from harness.data.config import MixedSourceConfig
from harness.data.randomness import keyed_rng


@dataclass(frozen=True)
class Mixture:
    names: list[str]
    weights: list[float]
    sizes: list[int]  # training examples
    offsets: list[int]  # each source's first index, then the number of all examples

    @classmethod
    def of(cls, sources: Mapping[str, MixedSourceConfig], sizes: list[int], offsets: list[int]) -> Self:
        return cls(list(sources), [source.weight for source in sources.values()], sizes, offsets)

    @property
    def per_epoch(self) -> list[int]:
        """Rounded to the nearest example, but to at least one."""
        pairs = zip(self.weights, self.sizes, strict=True)
        return [max(math.floor(weight * size + 0.5), 1) if weight else 0 for weight, size in pairs]

    @property
    def epoch_size(self) -> int:
        return sum(self.per_epoch)

    def copies(self) -> Iterator[tuple[int, int]]:
        """The parts of the training set, in order: each one's source, and the offset of its indices."""
        for source, weight in enumerate(self.weights):
            for copy in range(math.ceil(weight)):
                yield source, copy * self.offsets[-1] + self.offsets[source]

    def source_of(self, index: int) -> int:
        return int(np.searchsorted(self.offsets, index % self.offsets[-1], side="right")) - 1

    def positions(self, epoch: int, seed: int) -> NDArray[np.int64]:
        """Those in the training set that this epoch shows, in ascending order."""
        parts, start = [], 0
        for source, (weight, size, count) in enumerate(zip(self.weights, self.sizes, self.per_epoch, strict=True)):
            if count:
                copy, rank = np.divmod((epoch * count + np.arange(count)) % (math.ceil(weight) * size), size)
                parts.append(start + copy * size + keyed_rng(seed, "mixture", source).permutation(size)[rank])
                start += math.ceil(weight) * size
        return np.sort(np.concatenate(parts))

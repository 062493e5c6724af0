"""Which examples form each step: a pure function, the same on all ranks."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.data.loader_config import LoaderConfig
from harness.data.mixture import Mixture
from harness.data.randomness import keyed_rng
from harness.errors import UserError

Positions = NDArray[np.int64]


@dataclass(frozen=True)
class PlannedStep:
    epoch: int  # from 0
    positions: Positions  # in the data set
    number: int = 0  # in the run, from 1; 0 outside training


@dataclass(frozen=True)
class Plan:
    """The examples of each step. They do not depend on ranks, micro-batches or the collator."""

    lengths: NDArray[np.int64]
    config: LoaderConfig
    seed: int
    mixture: Mixture | None = None

    def __post_init__(self) -> None:
        longest = int(self.lengths.max(initial=0))
        if self.config.tokens is not None and longest > self.config.tokens:
            raise UserError(
                f"loader.tokens={self.config.tokens} is less than the longest example, of {longest} tokens. "
                f"Set loader.tokens={longest} or more, or lower data.max_length."
            )

    def epoch(self, epoch: int) -> Iterator[PlannedStep]:
        """Every example once, or as often as a mixture says. The last step may be smaller."""
        order = self._order(epoch)
        for start, end in itertools.pairwise(self._step_boundaries(order)):
            yield PlannedStep(epoch, order[start:end])

    def steps(self, count: int, *, after: int = 0) -> Iterator[PlannedStep]:
        """Steps `after + 1` to `count`, through as many epochs as that takes."""
        endless = itertools.chain.from_iterable(map(self.epoch, itertools.count()))
        for number, step in enumerate(itertools.islice(endless, after, count), start=after + 1):
            yield PlannedStep(step.epoch, step.positions, number)

    def steps_in(self, epochs: int) -> int:
        if self.config.batch_size is not None:
            return epochs * -(-len(self._order(0)) // self.config.batch_size)
        return sum(sum(1 for _ in self._step_boundaries(self._order(epoch))) - 1 for epoch in range(epochs))

    def _order(self, epoch: int) -> Positions:
        shown = self.mixture.positions(epoch, self.seed) if self.mixture else np.arange(len(self.lengths))
        return keyed_rng(self.seed, "order", epoch).permutation(shown) if self.config.shuffle else shown

    def _step_boundaries(self, order: Positions) -> Iterator[int]:
        """Where each step starts in `order`, then where the last one ends."""
        if self.config.batch_size is not None:
            yield from range(0, len(order), self.config.batch_size)
        else:
            tokens_before = np.concatenate([[0], np.cumsum(self.lengths[order])])
            cut = 0
            while cut < len(order):
                yield cut
                cut = int(tokens_before.searchsorted(tokens_before[cut] + self.config.tokens, side="right")) - 1
        yield len(order)

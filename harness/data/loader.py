"""Turns planned steps into this rank's micro-batches, prefetching in a background thread."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.data.batch import Batch, Collator
from harness.data.deal import ShareSchedule, deal
from harness.data.examples import Dataset, Example
from harness.data.loader_config import LoaderConfig
from harness.data.mixture import Mixture
from harness.data.plan import PlannedStep
from harness.data.prefetch import prefetched
from harness.data.randomness import StepDraws
from harness.distributed.tensors import pin
from harness.errors import UserError


@dataclass(frozen=True)
class RankBatches:
    """One rank's part of a step."""

    epoch: int
    indices: list[int]  # of the whole step, over all ranks
    batches: list[Batch]  # empty when the step has fewer examples than there are ranks
    dealt: float = 1.0  # the length of this rank's examples, over the mean rank's
    seconds: float = 0.0  # that reading and collating them took


@dataclass
class Loader:
    dataset: Dataset[Any]
    collator: Collator[Any]
    config: LoaderConfig
    dp_rank: int
    dp_size: int
    seed: int = 0  # for the collator's randomness
    mixture: Mixture | None = None  # a micro-batch then holds one source, so that the loss of each can be told apart
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))  # for which batches are pinned
    on_batch: Callable[[Any], None] | None = None  # gets each batch as soon as it is collated, in the loader's thread
    on_load: Callable[[PlannedStep], None] | None = None  # called before each step is read, in the loader's thread
    shares: ShareSchedule = field(default_factory=ShareSchedule)
    equal_passes: bool = False  # whether ranks wait for each other in every micro-batch, as under FSDP

    def iterate(self, steps: Iterable[PlannedStep]) -> Generator[RankBatches, None, None]:
        yield from prefetched(self._load, steps, self.config.prefetch)

    @cached_property
    def filler(self) -> Batch:
        """A dummy batch, run at weight zero by a rank that has fewer micro-batches than it must run."""
        return self.collate([self.dataset.filler()])[0]

    def collate(self, examples: list[Example], draws: StepDraws | None = None, most: int | None = None) -> list[Batch]:
        """Offer `examples` to the collator, `most` at a time, until it has taken them all."""
        collator = self.collator.for_step(draws) if draws else self.collator
        batches = []
        while examples:
            offered = examples[: most or self.config.micro_batch_size]
            batches.append(collator(offered))
            taken = self._taken(batches[-1], offered)
            examples = [example for example in examples if example.index not in taken]
        return batches

    def _load(self, step: PlannedStep) -> RankBatches:
        lengths, shares = self.dataset.lengths, self.shares.at(step.number)
        assigned = deal(step.positions, lengths, self.dp_size, shares)
        own, indices = assigned[self.dp_rank], self.dataset.indices[step.positions].tolist()
        draws = StepDraws(self.seed, step.epoch, training=step.number > 0, indices=tuple(indices), number=step.number)
        started, groups, most = time.perf_counter(), [own], self.config.micro_batch_size
        if self.on_load:
            self.on_load(step)
        if shares and not (most or self._max_tokens):  # with no limit, a micro-batch is as large as an equal share
            most = math.ceil(len(indices) / self.dp_size)
        if shares and self.equal_passes and shares[self.dp_rank] < max(shares):
            groups = self._spread(own, assigned[int(np.argmax(shares))], most)
        by_part = defaultdict[tuple[int, int], list[Example]](list)
        for number, group in enumerate(groups):
            for example in map(self.dataset.__getitem__, group):
                by_part[number, self.mixture.source_of(example.index) if self.mixture else 0].append(example)
        batches = [batch for examples in by_part.values() for batch in self.collate(examples, draws, most)]
        if self.on_batch:
            for batch in batches:
                self.on_batch(batch)
        dealt = float(self.dp_size * lengths[own].sum() / max(lengths[step.positions].sum(), 1))
        return RankBatches(step.epoch, indices, pin(batches, self.device), dealt, time.perf_counter() - started)

    @property
    def _max_tokens(self) -> int | None:
        return getattr(self.collator, "max_tokens", None)

    def _spread(self, own: list[int], fullest: list[int], most: int | None) -> list[list[int]]:
        """Split `own` in proportion to the micro-batches of a full share. One full pass would hold up all the peers."""
        passes: list[list[int]] = []
        for length in self.dataset.lengths[fullest].tolist():
            if not passes or len(passes[-1]) == most or sum(passes[-1]) + length > (self._max_tokens or math.inf):
                passes.append([])
            passes[-1].append(length)
        if len(passes) < 2:
            return [own]
        return deal(np.array(own, np.int64), self.dataset.lengths, len(passes), [*map(sum, passes)])

    def _taken(self, batch: Batch, offered: list[Example]) -> set[int]:
        name, choices = type(self.collator).__name__, [example.index for example in offered]
        if not (isinstance(batch, Batch) and isinstance(batch.index, Tensor) and batch.index.ndim == 1):
            raise UserError(f"{name} must return a Batch whose `index` is a 1-D tensor of the examples it took.")
        taken = set(batch.index.tolist())
        if not taken:
            raise UserError(f"{name} took none of the examples {choices}. A collator must take at least one.")
        if len(taken) < len(batch.index) or not taken.issubset(choices):
            raise UserError(
                f"{name} returned index {batch.index.tolist()} when offered {choices}. "
                "`index` must name offered examples only, each once."
            )
        return taken

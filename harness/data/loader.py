"""Turns planned steps into this rank's micro-batches, prefetching in a background thread."""

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from harness.data.batch import Batch, Collator
from harness.data.examples import Dataset, Example
from harness.data.loader_config import LoaderConfig
from harness.data.mixture import Mixture
from harness.data.plan import PlannedStep, deal
from harness.data.randomness import StepDraws
from harness.distributed.tensors import pin
from harness.errors import UserError


@dataclass(frozen=True)
class RankBatches:
    """One rank's part of a step."""

    epoch: int
    indices: list[int]  # of the whole step, over all ranks
    batches: list[Batch]  # empty when the step has fewer examples than there are ranks


@dataclass
class Loader:
    dataset: Dataset[Any]
    collator: Collator[Any]
    config: LoaderConfig
    dp_rank: int
    dp_size: int
    redeal: Callable[[PlannedStep, list[list[int]]], list[list[int]]] | None = None  # overrides the assignment to ranks
    seed: int = 0  # for the collator's randomness
    mixture: Mixture | None = None  # a micro-batch then holds one source, so that the loss of each can be told apart
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))  # for which batches are pinned
    on_batch: Callable[[Any], None] | None = None  # gets each batch as soon as it is collated, in the loader's thread

    def iterate(self, steps: Iterable[PlannedStep]) -> Generator[RankBatches, None, None]:
        if self.config.prefetch == 0:
            yield from map(self._load, steps)
            return
        pending: deque[Future[RankBatches]] = deque()
        worker = ThreadPoolExecutor(max_workers=1, thread_name_prefix="loader")
        try:
            for step in steps:
                pending.append(worker.submit(self._load, step))
                if len(pending) > self.config.prefetch:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            worker.shutdown(wait=False, cancel_futures=True)

    @cached_property
    def filler(self) -> Batch:
        """A dummy batch, run at weight zero by a rank that has fewer micro-batches than it must run."""
        return self.collate([self.dataset.filler()])[0]

    def collate(self, examples: list[Example], draws: StepDraws | None = None) -> list[Batch]:
        """Offer `examples` to the collator until it has taken them all."""
        collator = self.collator.for_step(draws) if draws else self.collator
        batches = []
        while examples:
            offered = examples[: self.config.micro_batch_size]
            batches.append(collator(offered))
            taken = self._taken(batches[-1], offered)
            examples = [example for example in examples if example.index not in taken]
        return batches

    def _load(self, step: PlannedStep) -> RankBatches:
        assigned = deal(step.positions, self.dataset.lengths, self.dp_size)
        own = (self.redeal(step, assigned) if self.redeal else assigned)[self.dp_rank]
        indices = self.dataset.indices[step.positions].tolist()
        draws = StepDraws(self.seed, step.epoch, training=step.number > 0, indices=tuple(indices))
        by_source = defaultdict[int, list[Example]](list)
        for example in map(self.dataset.__getitem__, own):
            by_source[self.mixture.source_of(example.index) if self.mixture else 0].append(example)
        batches = [batch for examples in by_source.values() for batch in self.collate(examples, draws)]
        if self.on_batch:
            for batch in batches:
                self.on_batch(batch)
        return RankBatches(step.epoch, indices, pin(batches, self.device))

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

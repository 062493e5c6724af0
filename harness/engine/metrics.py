"""Sums over the micro-batches and ranks of a step: counts on the host, terms and metrics on the device."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from harness.data.batch import Batch
from harness.data.mixture import Mixture
from harness.distributed.tensors import move
from harness.distributed.world import World
from harness.engine.loss import Output, Prepared
from harness.engine.observer import NO_REQUESTS, Requests
from harness.errors import UserError
from harness.trace import scope

_RESERVED_NAMES = {"loss", "lr", "grad_norm", "examples", "empty_steps", "skipped_steps"}  # under train/ or eval/


@dataclass(frozen=True)
class StepCounts:
    """What is known of a step before its first forward pass. Fillers are not counted."""

    denominators: dict[str, float]
    data: dict[str, float]  # examples, FLOPs and the batches' own counts
    work: list[float]  # per rank
    is_empty: bool  # no rank has anything to learn from

    @classmethod
    def reduce(cls, batches: Sequence[Batch], prepared: Sequence[Prepared[Any]], world: World) -> "StepCounts":
        denominators: Counter[str] = Counter()
        data: Counter[str] = Counter()
        work, useful = [0.0] * world.dp_size, 0
        for batch, ready in zip(batches, prepared, strict=True):
            real = not batch.is_filler
            counts = {"examples": len(batch.index), "flops": ready.flops, **batch.counts()}
            denominators.update({name: real * float(value) for name, value in ready.denominators.items()})
            data.update({name: real * value for name, value in counts.items()})
            work[world.dp_rank] += real * (len(batch.index) if ready.work is None else ready.work)
            useful += real and not ready.is_empty and any(ready.denominators.values())

        terms, names = sorted(denominators), sorted(data)
        local = [useful, *(denominators[term] for term in terms), *(data[name] for name in names), *work]
        totals = iter(world.sum(torch.tensor(local, dtype=torch.float64)).tolist())
        return cls(
            is_empty=next(totals) == 0,
            denominators={term: next(totals) for term in terms},
            data={name: next(totals) for name in names},
            work=list(totals),
        )


@dataclass(frozen=True)
class StepMeans:
    terms: dict[str, float]
    metrics: dict[str, float]  # a metric whose denominator is 0 is left out
    requests: Requests
    grad_norm: float

    def as_numbers(self) -> dict[str, float]:
        return {"loss": sum(self.terms.values()), **self.metrics}


class MetricAccumulator:
    """Running sums in one flat vector, which takes one all-reduce and one copy to the host."""

    def __init__(self, mixture: Mixture | None = None) -> None:
        self._mixture = mixture
        self._by_source: list[Tensor] = []  # each [numerator or denominator, terms]
        self._denominators: Counter[str] = Counter()
        self._layout: tuple[list[str], dict[str, torch.Size]] | None = None
        self._sums = torch.zeros(())

    @property
    def has_weight(self) -> bool:
        return any(self._denominators.values())

    def expect(self, counts: StepCounts) -> None:
        self._denominators.update(counts.denominators)

    def add(self, output: Output, *, real: bool) -> None:
        terms, metrics = sorted(output.terms), dict(sorted(output.metrics.items()))
        layout = (terms, {name: ratio.numerator.shape for name, ratio in metrics.items()})
        self._check(layout)
        parts = [output.terms[term] for term in terms]
        for numerator, denominator in metrics.values():
            parts += [numerator, torch.zeros_like(numerator, dtype=torch.float32) + denominator]
        flat = torch.cat([part.detach().float().flatten() for part in parts])
        self._sums = self._sums + (flat if real else torch.zeros_like(flat))

    def add_to_source(self, batch: Batch, prepared: Prepared[Any], output: Output) -> None:
        """In a mixture, all examples of a micro-batch are from one source."""
        if self._mixture is None:
            return
        terms = sorted(output.terms)
        numerators = torch.stack([output.terms[term].detach().float() for term in terms])
        denominators = torch.tensor([float(prepared.denominators[term]) for term in terms])
        sums = torch.stack([numerators, move(denominators, numerators.device)])
        self._by_source = self._by_source or [torch.zeros_like(sums)] * len(self._mixture.names)
        if not batch.is_filler:
            source = self._mixture.source_of(int(batch.index[0]))
            self._by_source[source] = self._by_source[source] + sums

    def own_terms(self) -> dict[str, float]:
        """This rank's numerators."""
        return dict(zip(sorted(self._denominators), self._sums.tolist(), strict=False))

    def means(self, world: World, requests: Requests = NO_REQUESTS, grad_norm: Tensor | None = None) -> StepMeans:
        """`grad_norm` is the same on all ranks already. It only shares the copy to the host."""
        assert self._layout is not None, "every rank runs at least one micro-batch"
        flags = move(torch.tensor(requests, dtype=torch.float32), self._sums.device)
        totals = torch.cat([self._sums, *(each.flatten() for each in self._by_source), flags])
        with scope("wait"):  # on an accelerator the host blocks in the copy, not in the collective, if a peer is stuck
            world.sum(totals)
            sums = iter(torch.cat([totals.new_zeros(1) if grad_norm is None else grad_norm[None], totals]).tolist())
        norm = next(sums)
        terms, shapes = self._layout
        term_means = {term: next(sums) / (self._denominators[term] or 1.0) for term in terms}
        metrics = {}
        for name, shape in shapes.items():
            numerators, denominators = ([next(sums) for _ in range(shape.numel())] for _ in range(2))
            names = [f"{name}_{position + 1}" for position in range(shape.numel())] if shape else [name]
            for full_name, numerator, denominator in zip(names, numerators, denominators, strict=True):
                if denominator:
                    metrics[full_name] = numerator / denominator
        for name in self._mixture.names if self._mixture else ():
            numerators, denominators = ([next(sums) for _ in terms] for _ in range(2))
            if any(denominators):
                metrics[f"{name}/loss"] = sum(
                    each / total for each, total in zip(numerators, denominators, strict=True) if total
                )
        return StepMeans(term_means, metrics, Requests(*map(bool, sums)), norm)

    def _check(self, layout: tuple[list[str], dict[str, torch.Size]]) -> None:
        if layout[0] != sorted(self._denominators):
            raise UserError(
                f"The loss returned the terms {layout[0]} but prepared denominators for "
                f"{sorted(self._denominators)}. Give each term one denominator of the same name."
            )
        if taken := sorted(_RESERVED_NAMES & layout[1].keys()):
            raise UserError(f"The loss returned a metric named '{taken[0]}', which the engine logs itself. Rename it.")
        if self._layout not in (None, layout):
            raise UserError(
                "The loss returned different metrics for two micro-batches. Always return the same names "
                "and shapes, with a denominator of 0 where there is nothing to count."
            )
        self._layout = layout


def step_loss(terms: Mapping[str, Tensor], counts: StepCounts, *, real: bool) -> Tensor:
    """One micro-batch's part of the step's loss. A weight of 0 keeps the graph, which peers' collectives need."""
    weights = {term: real / total if total else 0.0 for term, total in counts.denominators.items()}
    return torch.stack([numerator * weights[term] for term, numerator in terms.items()]).sum()

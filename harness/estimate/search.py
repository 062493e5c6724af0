"""The cheapest change that makes a step fit, without changing its result. What is offered has been estimated.

In order of cost: smaller micro-batches, FSDP, activation checkpointing, a sharded target, more ranks.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from harness.estimate.step import Estimate, estimate
from harness.run.config import Config
from harness.run.spec import with_overrides

_MAX_RANKS = 4096
_FSDP, _CHECKPOINTING = "parallel=fsdp", "loss.activation_checkpointing=true"
_SHARDED_TARGET = "target=sharded"

Overrides = tuple[str, ...]


class Remedy(NamedTuple):
    ranks: int
    overrides: Overrides  # to add
    estimate: Estimate


def cheapest_fit(
    load: Callable[[Sequence[str]], Config], overrides: Sequence[str], first: Estimate, limit: float
) -> Remedy | None:
    """`first` is the estimate that did not fit, and `load` makes a config of overrides."""
    config = load(overrides)
    sizes, is_sharded = list(_micro_batches(config, first)), config.target.kind == "sharded"

    @cache
    def tried(ranks: int, added: Overrides) -> Remedy:
        is_first = (ranks, added) == (first.ranks, ())
        return Remedy(ranks, added, first if is_first else estimate(load(with_overrides(overrides, added)), ranks))

    def largest_that_fits(ranks: int, layout: Overrides) -> Remedy | None:
        def fits(size: Overrides) -> bool:
            return tried(ranks, layout + size).estimate.peak_bytes <= limit

        shards = ranks if _FSDP in layout else config.parallel.shards(ranks)
        frozen = first.parts["frozen_target"] / (ranks if _SHARDED_TARGET in layout or is_sharded else 1)  # at least
        if first.state_bytes * first.shards / shards + frozen > limit or not fits(sizes[-1]):
            return None
        return tried(ranks, layout + sizes[bisect_left(sizes[:-1], True, key=fits)])

    sharding: Overrides = (_FSDP,) if config.parallel.kind != "fsdp" else ()
    checkpointing = (_CHECKPOINTING,) if getattr(config.loss, "activation_checkpointing", None) is False else ()
    here = sharding if first.shards < first.ranks else ()
    target: Overrides = (_SHARDED_TARGET,) if config.loss.has_target and config.target.kind == "local" else ()
    with_target = [target, here + target] * (first.ranks > 1)
    for layout in dict.fromkeys([(), here, checkpointing, here + checkpointing, *with_target]):
        if remedy := largest_that_fits(first.ranks, layout):
            return remedy

    ranks = 2 * first.ranks
    least = tried(ranks, sharding + checkpointing + target + sizes[-1]).estimate
    divided = ["weights", "gradients", "optimiser", *["frozen_target"] * (is_sharded or bool(target))]
    fixed = least.peak_bytes - sum(least.parts[part] for part in divided)
    layouts = dict.fromkeys([sharding, sharding + checkpointing, sharding + checkpointing + target])
    while fixed < limit and ranks <= _MAX_RANKS:
        may_fit = fixed + (least.peak_bytes - fixed) * least.ranks / ranks <= limit
        for layout in layouts if may_fit else ():
            if remedy := largest_that_fits(ranks, layout):
                return remedy
        ranks *= 2
    return None


def _micro_batches(config: Config, first: Estimate) -> Iterator[Overrides]:
    """The configured micro-batch, then each half of it, down to one example."""
    yield ()
    examples, tokens = first.micro_batch["examples"], first.micro_batch.get("tokens", 0)
    for halvings in range(1, examples.bit_length()):
        fewer = max(tokens >> halvings, first.longest_example)
        cuts_tokens = hasattr(config.collator, "max_tokens") and fewer < tokens
        yield f"loader.micro_batch_size={examples >> halvings}", *[f"collator.max_tokens={fewer}"] * cuts_tokens

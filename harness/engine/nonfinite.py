"""Finds where a NaN or an infinity came from. All ranks call it together, and only on a step that had one."""

import math
from collections.abc import Callable
from typing import Any

from harness.data.loader import RankBatches
from harness.distributed.parallel import Parallel
from harness.distributed.tensors import local_part

_MAX_SHOWN = 16


def trace_source(
    parallel: Parallel[Any], share: RankBatches, own_terms: dict[str, float], replay: Callable[[], object]
) -> str:
    """`replay` runs the step again and leaves each rank its own gradient, which the first run summed over ranks."""
    world = parallel.world
    examples = [index for batch in share.batches for index in batch.index.tolist()]
    nonfinite = (f"loss term '{name}' is {value}" for name, value in own_terms.items() if not math.isfinite(value))
    if found := _on_which_rank(world.gather_all((next(nonfinite, None), examples))):
        return found
    after_reduction = _nonfinite_gradient(parallel)
    if not parallel.is_sharded:  # FSDP reduces in every backward pass
        parallel.module.zero_grad()
        replay()
        if found := _on_which_rank(world.gather_all((_nonfinite_gradient(parallel), examples))):
            return found
    what = next(filter(None, world.gather_all(after_reduction)), "gradient's norm overflows")
    return f"The {what} once summed over ranks, with examples {_listed(share.indices)}"


def _nonfinite_gradient(parallel: Parallel[Any]) -> str | None:
    for name, parameter in parallel.module.named_parameters():
        if parameter.grad is not None and not local_part(parameter.grad).isfinite().all():
            return f"gradient of {name} is not finite"
    return None


def _on_which_rank(reports: list[tuple[str | None, list[int]]]) -> str | None:
    if not (ranks := [rank for rank, (what, _) in enumerate(reports) if what]):
        return None
    what, examples = reports[ranks[0]]
    others = f" (and on ranks {_listed(ranks[1:])})" if ranks[1:] else ""
    return f"The {what} on rank {ranks[0]}, with examples {_listed(examples)}{others}"


def _listed(numbers: list[int]) -> str:
    return str(numbers) if len(numbers) <= _MAX_SHOWN else f"{numbers[:_MAX_SHOWN]} and more"

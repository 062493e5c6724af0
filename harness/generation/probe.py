"""Finds the fastest cache with which a loaded model computes what it computes without one, on a few tokens."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness.distributed.world import World
from harness.errors import UserError
from harness.generation.cache import CachedModel, OwnCache, Preallocated, Replayed, TokenByToken, Uncached
from harness.models.language_model import LanguageModel
from harness.models.probes import MODEL_ERRORS, first_line

log = logging.getLogger(__name__)

_ROWS, _LENGTH = 3, 12
_SHARED = 2  # tokens that all rows start with
_FLOAT32_TOLERANCE = 1e-3  # relative
_NOISE_FACTOR = 1.5  # in bfloat16, right caches were within 0.6 of the noise, and wrong ones beyond 2.2


class CachePlan(NamedTuple):
    kind: type[CachedModel]
    batches: bool = False  # whether prompts can share a padded batch


class _Sample(NamedTuple):
    rows: list[list[int]]
    expected: Tensor  # their hidden states without a cache


# Each yields cached hidden states with the uncached ones, both [positions, hidden].
_Trial = Callable[[CachePlan, LanguageModel, _Sample], Iterator[tuple[Tensor, Tensor]]]


def plan_rewinding(model: LanguageModel, hint: str) -> CachePlan:
    """For speculative decoding. `hint` ends the error for a model that cannot be decoded."""
    plans = [CachePlan(kind) for kind in (Preallocated, OwnCache, Replayed, TokenByToken, Uncached)]
    return _first_right(plans, _rewind, model, hint, World())


def plan_generation(model: LanguageModel, hint: str, world: World | None = None) -> CachePlan:
    """For `generate`. With a `world`, all its ranks must call it, and they take rank 0's result."""
    plans = [CachePlan(kind, batches) for batches in (True, False) for kind in (Preallocated, OwnCache)]
    return _first_right([*plans, CachePlan(Uncached)], _generate, model, hint, world or World())


@torch.no_grad()
def _first_right(plans: Sequence[CachePlan], trial: _Trial, model: LanguageModel, hint: str, world: World) -> CachePlan:
    vocabulary = model.config.vocab_size
    # From the middle of the vocabulary, which holds no image or pad token.
    rows = np.random.default_rng(0).integers(vocabulary // 4, vocabulary // 2, (_ROWS, _LENGTH))
    rows[:, :_SHARED] = rows[0, :_SHARED]
    inputs = torch.tensor(rows, device=model.device)
    sample = _Sample(rows.tolist(), model.hidden_states(input_ids=inputs, use_cache=False))
    tolerance = _tolerance(model, inputs, sample.expected)
    for plan in plans:
        try:
            difference = _difference(*map(torch.cat, zip(*trial(plan, model, sample), strict=True)))
            problem = None if difference <= tolerance else f"outputs differ by {difference:.1%}"
        except torch.OutOfMemoryError:
            raise
        except MODEL_ERRORS as error:
            problem = first_line(error)
        if not (problem := world.broadcast(problem)):
            if plan.kind is Uncached and world.is_main:
                log.warning("No cache works with %s, so each new token runs the whole text again.", model.name)
            return plan
        log.info("%s does not decode with %s: %s", model.name, plan, problem)
    raise UserError(
        f"model.name={model.name} cannot be decoded: even without a cache, it does not continue a text as it "
        f"reads a whole one ({problem}). {hint}"
    )


def _tolerance(model: LanguageModel, inputs: Tensor, expected: Tensor) -> float:
    """In half precision it is measured, by rounding the embeddings differently.

    No constant would do: a small Mamba that ignores its state is less wrong than a deep mixture of experts rounds.
    """
    is_autocast = torch.is_autocast_enabled(inputs.device.type)
    dtype = torch.get_autocast_dtype(inputs.device.type) if is_autocast else model.head.weight.dtype
    if dtype == torch.float32:
        return _FLOAT32_TOLERANCE

    def perturb(_module: Any, _inputs: Any, output: Tensor) -> Tensor:
        steps = torch.tensor(np.random.default_rng(0).integers(-1, 2, output.shape), device=output.device)
        return (output * (1 + torch.finfo(dtype).eps * steps)).to(output.dtype)

    with model.model.get_input_embeddings().register_forward_hook(perturb):
        return _NOISE_FACTOR * _difference(model.hidden_states(input_ids=inputs, use_cache=False), expected)


def _difference(ours: Tensor, theirs: Tensor) -> float:
    """The mean over positions of the relative error."""
    return float(((ours.float() - theirs.float()).norm(dim=-1) / theirs.float().norm(dim=-1)).mean())


def _rewind(plan: CachePlan, model: LanguageModel, sample: _Sample) -> Iterator[tuple[Tensor, Tensor]]:
    (ids, wrong, _), expected = sample.rows, sample.expected[0]
    if issubclass(plan.kind, OwnCache):
        _require_state_is_read(plan.kind, model, ids)
    cache = plan.kind(model, _LENGTH)
    yield cache.run([ids[:3]])[0, 2:], expected[2:3]
    for kept, rejected in ((1, 3), (1, 0), (2, 2), (3, 0), (1, 1)):
        span = slice(cache.length, cache.length + kept)
        yield cache.run([ids[span] + wrong[_LENGTH - rejected :]], rewindable=True)[0, :kept], expected[span]
        cache.rewind(span.stop)


def _require_state_is_read(kind: type[OwnCache], model: LanguageModel, ids: list[int]) -> None:
    """Some layers start every pass of several tokens from a zero state. In bfloat16 a tolerance may miss that."""
    intact, changed = kind(model, _LENGTH), kind(model, _LENGTH)
    for cache in (intact, changed):
        cache.run([ids[:3]])
    states = [state.add_(1) for state in changed.recurrent_states()]
    if states and torch.equal(*(cache.run([ids[3:6]], rewindable=True) for cache in (intact, changed))):
        raise ValueError("a pass of several tokens ignores the recurrent state")


def _generate(plan: CachePlan, model: LanguageModel, sample: _Sample) -> Iterator[tuple[Tensor, Tensor]]:
    lengths = [3, 5, 9] if plan.batches else [3]
    cache, active = plan.kind(model, _LENGTH, len(lengths)), list(range(len(lengths)))
    hidden = cache.prefill([sample.rows[row][: lengths[row]] for row in active])
    for step in range(3):
        if step == 1 and plan.batches:
            cache.keep_rows(active := [0, 2])
        if step:
            hidden = cache.run([[sample.rows[row][lengths[row] + step - 1]] for row in active])[:, 0]
        yield hidden, torch.stack([sample.expected[row, lengths[row] + step - 1] for row in active])

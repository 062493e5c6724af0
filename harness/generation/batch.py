"""The loop that continues several prompts at once."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from harness.generation.probe import CachePlan
from harness.generation.sampling import most_likely
from harness.models.language_model import LanguageModel

# Chooses a token for each row of the logits, given which prompt each row continues and how many tokens it has added.
Chooser = Callable[[Tensor, list[int], int], list[int]]


class Continuation(NamedTuple):
    prompt: int  # its index
    tokens: list[int]  # without the stop token
    cut_off: bool


def generate(
    model: LanguageModel,
    plan: CachePlan,
    prompts: Sequence[list[int]],
    limits: Sequence[int],
    stop_tokens: Collection[int],
    choose: Chooser,
) -> Iterator[Continuation]:
    """Yields each continuation as it ends. `limits` are the most tokens to add to each prompt, at least 1."""
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    generated: list[list[int]] = [[] for _ in prompts]
    for active in [order] if plan.batches else [[index] for index in order]:  # for each row of the cache, its prompt
        steps = max(limits[index] for index in active)
        cache = plan.kind(model, len(prompts[active[-1]]) + steps, len(active))
        hidden = cache.prefill([prompts[index] for index in active])
        for step in range(steps):
            tokens, kept = choose(model.head.logits(hidden), active, step), list(range(len(active)))
            for row, index in reversed(list(enumerate(active))):
                stopped = tokens[row] in stop_tokens
                generated[index] += [] if stopped else [tokens[row]]
                if stopped or len(generated[index]) == limits[index]:
                    yield Continuation(index, generated[index], cut_off=not stopped)
                    kept[row] = kept[-1]  # the last row fills the gap, so the rest need not move
                    kept.pop()
            if not kept:
                break
            if len(kept) < len(active):
                cache.keep_rows(kept)
                active[:] = [active[row] for row in kept]
            hidden = cache.run([generated[index][-1:] for index in active])[:, 0]


def greedy_answers(
    model: LanguageModel,
    plan: CachePlan,
    stop_tokens: Collection[int],
    prompts: Sequence[list[int]],
    limits: Sequence[int],
) -> list[list[int]]:
    """In the order of `prompts`, each with the stop token that ended it, if any."""
    answers: list[list[int]] = [[] for _ in prompts]

    def choose(logits: Tensor, active: list[int], _step: int) -> list[int]:
        tokens = most_likely(logits).tolist()
        for index, token in zip(active, tokens, strict=True):
            answers[index].append(token)
        return tokens

    list(generate(model, plan, prompts, limits, stop_tokens, choose))
    return answers

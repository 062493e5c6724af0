"""`loss.regenerate`: the draft trains on the target's answers to the data's prompts, in place of the data's text."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from numpy.typing import NDArray

from harness.data.examples import Dataset, Document, TextExample
from harness.distributed.world import World
from harness.generation.prompts import prompt_length
from harness.io.cache import check_writable, using_cache
from harness.io.digests import value_digest
from harness.io.files import read_json_file, write_atomic
from harness.losses.chunks import chunks
from harness.losses.config import BuildContext
from harness.losses.draft.target import Target
from harness.losses.draft.target_backends.base import Answerer
from harness.trace import progress

FORMAT_VERSION = 1
_BATCH_PROMPTS, _BATCH_TOKENS = 128, 2**15


class RegeneratedDataset:
    """Each example keeps its length, so the plan of steps stays. What follows an early stop is not a target."""

    def __init__(self, original: Dataset[TextExample], answers: Mapping[int, NDArray[np.int64]]) -> None:
        self._original, self._answers = original, answers  # by position
        self.indices, self.lengths, self.filler = original.indices, original.lengths, original.filler

    def __len__(self) -> int:
        return len(self._original)

    def __getitem__(self, position: int) -> TextExample:
        example = self._original[position]
        if (answer := self._answers.get(position)) is None:
            return example
        (document,), start = example.documents, prompt_length(example.documents[0])
        ids, places = document.ids.copy(), np.arange(len(document.ids))
        ids[start : start + len(answer)] = answer
        return TextExample(example.index, (Document(ids, (places >= start) & (places < start + len(answer))),))


@torch.no_grad()
def with_regenerated_data(context: BuildContext, target: Target) -> BuildContext:
    """Every rank must call it. The context's loaders are changed in place."""
    splits, answerer = context.splits, cache(partial(target.answerer, context, "Set loss.regenerate=false."))
    digests, datasets = [splits.fingerprint], []
    for feed in (context.training, context.held_out, *context.eval_sets.values()):
        original = feed.loader.dataset
        used = _trained_positions(context) if feed is context.training else range(len(original))
        documents = {position: original[position].documents[0] for position in used}
        starts = {position: start for position, document in documents.items() if (start := prompt_length(document))}
        prompts = [documents[position].ids[:start].tolist() for position, start in starts.items()]
        limits = [len(documents[position].ids) - start for position, start in starts.items()]
        answers = _cached_answers(context, answerer, prompts, limits) if prompts else []
        feed.loader.dataset = RegeneratedDataset(original, dict(zip(starts, map(np.array, answers), strict=True)))
        digests.append(value_digest([list(starts), answers]))
        datasets.append(feed.loader.dataset)
    train, held_out, *others = datasets
    eval_sets = dict(zip(context.eval_sets, others, strict=True))
    return replace(
        context,
        splits=replace(splits, train=train, eval=held_out, eval_sets=eval_sets, fingerprint=value_digest(digests)),
    )


def _trained_positions(context: BuildContext) -> Sequence[int]:
    """A short run needs answers to only some."""
    seen: set[int] = set()
    for step in context.training.plan.steps(context.steps):
        seen.update(map(int, step.positions))
        if len(seen) == len(context.splits.train):
            break
    return sorted(seen)


def _cached_answers(
    context: BuildContext, answerer: Callable[[], Answerer], prompts: list[list[int]], limits: list[int]
) -> list[list[int]]:
    key = value_digest([context.source.revision, prompts, limits, str(context.dtype)])[:32]
    path, world = context.cache_root / f"answers-v{FORMAT_VERSION}" / f"{key}.json", context.world
    if answers := world.broadcast(
        read_json_file(path, FORMAT_VERSION)["answers"] if world.is_main and path.is_file() else None
    ):
        return answers
    with using_cache("cache of answers", context.cache_root):
        check_writable(path.parent)
    answers = _answer_all(answerer(), prompts, limits, world)
    if world.is_main:
        with using_cache("cache of answers", context.cache_root):
            write_atomic(path, json.dumps({"version": FORMAT_VERSION, "answers": answers}))
    return answers


def _answer_all(answer: Answerer, prompts: Sequence[list[int]], limits: Sequence[int], world: World) -> list[list[int]]:
    """The batches are the same on any number of ranks, since a batch's rounding may break a tie."""
    order = sorted(range(len(prompts)), key=lambda place: len(prompts[place]))
    longest = max(len(prompt) for prompt in prompts) + max(limits)
    size = min(_BATCH_PROMPTS, _BATCH_TOKENS // longest, -(-len(order) // 2))  # two ranks share even a small set
    batches = [order[part] for part in chunks(len(order), max(1, size))]
    own: dict[int, list[int]] = {}
    for first in range(0, len(batches), world.dp_size):
        progress("Answering the prompts", first, len(batches))
        places = batches[first + world.dp_rank] if first + world.dp_rank < len(batches) else []
        # A rank without a batch still makes the call, for one token, since the target may be sharded.
        asked = [(prompts[place], limits[place]) for place in places] or [(prompts[order[0]], 1)]
        own |= zip(places, answer(*zip(*asked, strict=True)), strict=False)
        world.barrier("answering the prompts")
    progress("Answering the prompts", len(batches), len(batches))
    found = {place: tokens for of_rank in world.gather(own) for place, tokens in of_rank.items()}
    return [found[place] for place in range(len(prompts))]

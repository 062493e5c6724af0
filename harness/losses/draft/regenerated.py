"""`loss.regenerate`: the draft trains on the target's answers to the data's prompts, in place of the data's text."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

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
    splits = context.splits
    feeds = [context.training, context.held_out, *context.eval_sets.values()]
    originals = [splits.train, splits.eval, *splits.eval_sets.values()]
    places, prompts, limits = [], [], []
    used = [_trained_positions(context), *(range(len(dataset)) for dataset in originals[1:])]
    for split, dataset in enumerate(originals):
        for position in used[split]:
            if start := prompt_length(document := dataset[position].documents[0]):
                places.append((split, position))
                prompts.append(document.ids[:start].tolist())
                limits.append(len(document.ids) - start)

    answers = _cached_answers(context, target, prompts, limits)
    by_split: list[dict[int, NDArray[np.int64]]] = [{} for _ in originals]
    for (split, position), answer in zip(places, answers, strict=True):
        by_split[split][position] = np.array(answer, np.int64)
    train, held_out, *others = datasets = list(map(RegeneratedDataset, originals, by_split))
    for feed, dataset in zip(feeds, datasets, strict=True):
        feed.loader.dataset = dataset
    eval_sets, fingerprint = (
        dict(zip(splits.eval_sets, others, strict=True)),
        value_digest([splits.fingerprint, answers]),
    )
    return replace(
        context, splits=replace(splits, train=train, eval=held_out, eval_sets=eval_sets, fingerprint=fingerprint)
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
    context: BuildContext, target: Target, prompts: list[list[int]], limits: list[int]
) -> list[list[int]]:
    key = value_digest([context.source.revision, prompts, limits, str(context.dtype)])[:32]
    path, world = context.cache_root / f"answers-v{FORMAT_VERSION}" / f"{key}.json", context.world
    if not prompts:
        return []
    if answers := world.broadcast(
        read_json_file(path, FORMAT_VERSION)["answers"] if world.is_main and path.is_file() else None
    ):
        return answers
    with using_cache("cache of answers", context.cache_root):
        check_writable(path.parent)
    answers = _answer_all(target.answerer(context, "Set loss.regenerate=false."), prompts, limits, world)
    if world.is_main:
        with using_cache("cache of answers", context.cache_root):
            write_atomic(path, json.dumps({"version": FORMAT_VERSION, "answers": answers}))
    return answers


def _answer_all(answer: Answerer, prompts: Sequence[list[int]], limits: Sequence[int], world: World) -> list[list[int]]:
    """The batches are the same on any number of ranks, since a batch's rounding may break a tie."""
    order = sorted(range(len(prompts)), key=lambda place: len(prompts[place]))
    longest = max(len(prompt) for prompt in prompts) + max(limits)
    batches = [order[part] for part in chunks(len(order), max(1, min(_BATCH_PROMPTS, _BATCH_TOKENS // longest)))]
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

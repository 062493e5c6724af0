"""Samples anchors and builds their blocks, on the host: each slot's label and weight. Then the metrics over slots.

The metrics use the true previous tokens, so real decoding does worse.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.data.batch import TextBatch
from harness.data.examples import Dataset, TextExample
from harness.engine.loss import Ratio, Step
from harness.errors import UserError
from harness.losses.chunks import RowScores

Eligibility = Callable[[NDArray[np.bool_]], NDArray[np.bool_]]  # a document's loss mask -> its possible anchors
_MAX_EXAMPLES = 200_000  # evenly spaced; more would hardly change the choice


def adjacent_targets(targets: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """An anchor is a target that is followed by a target."""
    return np.append(targets[:-1] & targets[1:], False)


def adjacent_targets_after_first(targets: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """For a draft that starts from the state before its anchor."""
    return adjacent_targets(targets) & (np.arange(len(targets)) > 0)


def sample_anchors(batch: TextBatch, step: Step, count: int | None, eligible: Eligibility) -> list[NDArray[np.int64]]:
    """For each example, up to `count` sorted positions within it, or without a count all. There may be none."""
    targets = batch.loss_mask.flatten().numpy()
    anchors = []
    for index, span in zip(batch.index.tolist(), batch.spans, strict=True):
        candidates = np.flatnonzero(eligible(targets[span.where]))
        anchors.append(np.sort(step.rng(index, "anchors").permutation(candidates)[:count]))
    return anchors


def require_anchors(dataset: Dataset[TextExample], eligible: Eligibility, source: str) -> None:
    if not any(eligible(dataset[position].documents[0].targets).any() for position in range(len(dataset))):
        raise UserError(
            f"{source} has no anchor: no training example has two target tokens in a row, so a draft has nothing "
            "to learn. `harness data` shows the targets; longer answers or a larger data.max_length give more."
        )


def most_frequent_targets(dataset: Dataset[TextExample], vocab_size: int, count: int) -> NDArray[np.int64]:
    """Sorted by id. Ties, including unseen tokens, go to the lower id, which is the earlier BPE merge."""
    seen = np.zeros(vocab_size, np.int64)
    for position in range(0, len(dataset), -(-len(dataset) // _MAX_EXAMPLES)):
        (document,) = dataset[position].documents
        np.add.at(seen, document.ids[document.targets], 1)
    return np.sort(np.argsort(-seen, kind="stable")[:count])


@dataclass(frozen=True)
class Slots:
    """The supervised slots, sorted by source. A slot's source is the position just before its label.

    Overlapping blocks share sources, and with them the teacher's distribution and the previous token.
    """

    indices: Tensor  # [slots]: indices into the flattened [blocks, block size]
    labels: Tensor  # [slots]
    weights: Tensor  # [slots]
    sources: Tensor  # [sources]: distinct positions in the flattened batch
    source_of: Tensor  # [slots]: indices into `sources`, non-decreasing
    source_of_on_host: NDArray[np.int64]

    def sources_of(self, rows: slice) -> tuple[slice, Tensor]:
        """The range of sources that these slots use, and each slot's offset in that range."""
        first, last = self.source_of_on_host[[rows.start, rows.stop - 1]].tolist()
        return slice(first, last + 1), self.source_of[rows] - first


@dataclass(frozen=True)
class Blocks:
    """All blocks of a micro-batch, document after document. There is always at least one."""

    anchors: Tensor  # [blocks]: positions in the flattened batch
    documents: list[tuple[int, NDArray[np.int64]]]  # (start, anchors within it) of each document that has blocks
    previous: Tensor  # [blocks, block size]: the true token before each slot's label
    supervised: Tensor  # [blocks, block size]
    slots: Slots

    def spread(self, values: Tensor) -> Tensor:
        """[slots] -> [blocks, block size], with 0 where nothing is supervised."""
        grid = torch.zeros(self.supervised.numel(), device=values.device)
        return grid.index_copy_(0, self.slots.indices, values.float()).view_as(self.supervised)

    def at_slots(self, grid: Tensor) -> Tensor:
        """[blocks, block size, ...] -> [slots, ...]"""
        return grid.flatten(0, 1).index_select(0, self.slots.indices)


def build_blocks(
    batch: TextBatch,
    anchors: Sequence[NDArray[np.int64]],
    *,
    block_size: int,
    shift: int,
    stop_at_non_target: bool,
    gamma: float | None,
) -> Blocks:
    """`anchors` holds positions relative to each document. No label lies beyond its document."""
    documents = [(span, found) for span, found in zip(batch.spans, anchors, strict=True) if len(found)]
    has_anchors = bool(documents)
    if not has_anchors:  # run one unsupervised block, so that every parameter gets a zero gradient
        documents = [(batch.spans[0], np.zeros(1, np.int64))]
    flat_anchors = np.concatenate([span.start + found for span, found in documents])
    ends = np.concatenate([np.full(len(found), span.start + span.length) for span, found in documents])

    ids, targets = batch.input_ids.flatten().numpy(), batch.loss_mask.flatten().numpy()
    depths = np.arange(block_size) + shift
    wanted = flat_anchors[:, None] + depths
    label_at = np.minimum(wanted, ends[:, None] - 1)
    source_at = np.maximum(label_at - 1, flat_anchors[:, None])
    supervised = has_anchors & (wanted == label_at) & targets[label_at] & (depths >= 1)
    if stop_at_non_target:
        supervised[:, 1 - shift :] = np.logical_and.accumulate(supervised[:, 1 - shift :], axis=1)

    indices = np.flatnonzero(supervised)
    indices = indices[np.argsort(source_at.flat[indices], kind="stable")]
    sources, source_of = np.unique(source_at.flat[indices], return_inverse=True)
    decay = np.exp(-(depths - 1) / gamma) if gamma else np.ones(block_size)
    slots = Slots(
        indices=torch.from_numpy(indices),
        labels=torch.from_numpy(ids[label_at.flat[indices]]),
        weights=torch.from_numpy(decay[indices % block_size]).float(),
        sources=torch.from_numpy(sources),
        source_of=torch.from_numpy(source_of),
        source_of_on_host=source_of,
    )
    return Blocks(
        anchors=torch.from_numpy(flat_anchors),
        documents=[(span.start, found) for span, found in documents],
        previous=torch.from_numpy(ids[source_at]),
        supervised=torch.from_numpy(supervised),
        slots=slots,
    )


def slot_mean(values: Tensor) -> Ratio:
    return Ratio(values.sum(), len(values))


def weighted_mean(values: Tensor, blocks: Blocks) -> Ratio:
    return Ratio((blocks.slots.weights * values).sum(), blocks.slots.weights.sum())


def position_means(values: Tensor, blocks: Blocks) -> Ratio:
    return Ratio(blocks.spread(values).sum(dim=0), blocks.supervised.sum(dim=0))


def estimated_length(accepted: Tensor, blocks: Blocks) -> Ratio:
    """Per block: 1 for the target's own token, plus each slot's probability that it and all before it are accepted."""
    accept_probs = torch.where(blocks.supervised, blocks.spread(accepted), 1.0)
    live_blocks = blocks.supervised.any(dim=1).sum()
    return Ratio(live_blocks + (accept_probs.cumprod(dim=1) * blocks.supervised).sum(), live_blocks)


def token_metrics(scores: RowScores, blocks: Blocks) -> dict[str, Ratio]:
    correct = scores.prediction == blocks.slots.labels
    return {
        "ce": weighted_mean(scores.loss, blocks),
        "ce_position": position_means(scores.loss, blocks),
        "accuracy": slot_mean(correct),
        "accuracy_position": position_means(correct, blocks),
        "tau_greedy": estimated_length(correct, blocks),
    }


def teacher_metrics(scores: RowScores, teacher: RowScores, blocks: Blocks) -> dict[str, Ratio]:
    """The teacher's `loss` is its L1 distance from the draft."""
    return {
        "l1": weighted_mean(teacher.loss, blocks),
        "tau_expected": estimated_length(acceptance(teacher.loss), blocks),
        "accept_position": position_means(acceptance(teacher.loss), blocks),
        "teacher_agreement": slot_mean(scores.prediction == teacher.prediction),
        "teacher_top1_prob": slot_mean(teacher.top_prob),
        "draft_top1_prob": slot_mean(scores.top_prob),
    }


def acceptance(l1: Tensor) -> Tensor:
    """The probability that rejection sampling accepts a proposal."""
    return (1 - l1 / 2).clamp(0, 1)

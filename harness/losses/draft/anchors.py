"""Samples the anchors at which blocks start, and chooses a draft vocabulary, from the data's targets."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from harness.data.batch import TextBatch
from harness.data.examples import Dataset, TextExample
from harness.engine.loss import Step
from harness.errors import UserError

Eligibility = Callable[[NDArray[np.bool_]], NDArray[np.bool_]]  # a document's loss mask -> its possible anchors
_MAX_EXAMPLES = 200_000  # evenly spaced; more would hardly change the choice


def adjacent_targets(targets: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """An anchor is a target that is followed by a target."""
    return np.append(targets[:-1] & targets[1:], False)


def sample_anchors(batch: TextBatch, step: Step, count: int, eligible: Eligibility) -> list[NDArray[np.int64]]:
    """For each example, up to `count` sorted positions within it. There may be none."""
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

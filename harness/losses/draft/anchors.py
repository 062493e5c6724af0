"""The one anchor sampler. A method may change which positions are eligible, and nothing else."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from harness.data.batch import TextBatch
from harness.data.examples import Dataset, TextExample
from harness.engine.loss import Step
from harness.errors import UserError

Eligibility = Callable[[NDArray[np.bool_]], NDArray[np.bool_]]  # a document's loss mask -> its possible anchors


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

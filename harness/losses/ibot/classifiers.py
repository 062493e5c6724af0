"""Classifiers on frozen features: weighted k-NN, and a linear probe."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from harness.engine.observer import TableRows
from harness.engine.optim import cosine
from harness.losses.chunks import chunks
from harness.losses.ibot.hyperparameters import ProbeConfig
from harness.trace import progress

PROBE_BLOCKS = 4
_RATES = (*(digit * 10.0**power for power in range(-5, -1) for digit in (1, 2, 5)), 0.1)  # at a batch of 256
_MOMENTUM = 0.9
_VALIDATION_SHARE = 0.1
_MAX_SIMILARITIES = 2**24  # formed at once


class Labelled(NamedTuple):
    features: Tensor  # [images, ...]
    labels: Tensor  # [images]


def knn_hits(bank: Labelled, queries: Labelled, classes: int, neighbours: Sequence[int], temperature: float) -> Tensor:
    """For each k, the number of queries classified correctly by a vote with weights exp(cosine / temperature)."""
    bank_unit, query_unit = (functional.normalize(part.features, dim=1) for part in (bank, queries))
    hits = bank_unit.new_zeros(len(neighbours))
    for rows in chunks(len(query_unit), max(1, _MAX_SIMILARITIES // len(bank_unit))):
        similarity, nearest = (query_unit[rows] @ bank_unit.T).topk(min(max(neighbours), len(bank_unit)))
        weights, labels = (similarity / temperature).softmax(1), bank.labels[nearest]
        for index, k in enumerate(neighbours):
            votes = bank_unit.new_zeros(len(weights), classes).scatter_add_(1, labels[:, :k], weights[:, :k])
            hits[index] += (votes.argmax(1) == queries.labels[rows]).sum()
    return hits


def linear_probe(
    bank: Labelled,
    views: Sequence[Tensor],
    queries: Labelled,
    classes: int,
    config: ProbeConfig,
    rng: np.random.Generator,
) -> tuple[float, TableRows]:
    """The query accuracy of the probe that is best on a validation part of the bank, and a table row per probe.

    Features are [images, blocks + 1, width]: the CLS tokens of the last blocks, then the mean patch token.
    `views` holds them for augmented copies of the bank.
    """
    order = rng.permutation(len(bank.labels))
    validation, training = np.split(order, [max(1, round(_VALIDATION_SHARE * len(order)))])
    blocks, device = bank.features.shape[1] - 1, bank.features.device
    train = Labelled(torch.cat([bank.features, *views]), bank.labels.repeat(1 + len(views)))
    shape = (config.steps, config.batch_size)
    batches = torch.from_numpy(rng.choice(training, shape) + len(order) * rng.integers(1 + len(views), size=shape))
    rates = torch.tensor(_RATES, device=device) * config.batch_size / 256

    rows, scores = [], []
    for used in sorted({1, blocks}):
        for with_patches in (False, True):
            columns = slice(blocks - used, blocks + with_patches)
            probes = _Probes(train.features[:, columns], classes, rates)
            probes.fit(Labelled(train.features[:, columns], train.labels), batches.to(device))
            validation_accuracy = probes.accuracy(Labelled(bank.features[validation, columns], bank.labels[validation]))
            scores += probes.accuracy(Labelled(queries.features[:, columns], queries.labels))
            rows += [
                {"blocks": used, "mean_patch": with_patches, "lr": float(f"{rate:.3g}"), "accuracy_in_bank": accuracy}
                for rate, accuracy in zip(rates.tolist(), validation_accuracy, strict=True)
            ]
    best = max(range(len(rows)), key=lambda index: rows[index]["accuracy_in_bank"])
    return scores[best], [row | {"chosen": index == best} for index, row in enumerate(rows)]


class _Probes:
    """One linear classifier for each learning rate, all in one matrix whose last row is the biases."""

    def __init__(self, like: Tensor, classes: int, rates: Tensor) -> None:
        self._weights = like.new_zeros(like[0].numel() + 1, len(rates) * classes)
        self._rates, self._classes = rates.repeat_interleave(classes), classes

    def fit(self, train: Labelled, batches: Tensor) -> None:
        velocity = torch.zeros_like(self._weights)
        for step, batch in enumerate(batches):
            inputs = self._inputs(train.features[batch])
            errors = self._logits(inputs).softmax(2) - functional.one_hot(train.labels[batch], self._classes)[:, None]
            velocity.addmm_(inputs.T, errors.flatten(1), beta=_MOMENTUM, alpha=1 / len(batch))
            self._weights.addcmul_(velocity, self._rates, value=-cosine(1, 0, step / len(batches)))
            if step % 100 == 0 or step + 1 == len(batches):
                progress("Linear probe", step + 1, len(batches))

    def accuracy(self, test: Labelled) -> list[float]:
        hits = [
            (self._logits(self._inputs(test.features[rows])).argmax(2) == test.labels[rows, None]).sum(0)
            for rows in chunks(len(test.labels), 1024)
        ]
        return [count / len(test.labels) for count in torch.stack(hits).sum(0).tolist()]

    def _inputs(self, features: Tensor) -> Tensor:
        return functional.pad(features.flatten(1), (0, 1), value=1.0)

    def _logits(self, inputs: Tensor) -> Tensor:
        return (inputs @ self._weights).unflatten(1, (-1, self._classes))

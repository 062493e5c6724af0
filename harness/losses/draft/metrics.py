"""Training-time estimates of a draft's quality. They use the true previous tokens, so real decoding does worse."""

import torch
from torch import Tensor

from harness.engine.loss import Ratio
from harness.losses.draft.blocks import Blocks
from harness.losses.softmax import RowScores


def slot_mean(values: Tensor) -> Ratio:
    return Ratio(values.sum(), len(values))


def weighted_mean(values: Tensor, blocks: Blocks) -> Ratio:
    return Ratio((blocks.slots.weights * values).sum(), blocks.slots.weights.sum())


def position_means(values: Tensor, blocks: Blocks) -> Ratio:
    return Ratio(blocks.spread(values).sum(dim=0), blocks.supervised.sum(dim=0))


def estimated_length(acceptance: Tensor, blocks: Blocks) -> Ratio:
    """Per block: 1 for the target's own token, plus each slot's probability that it and all before it are accepted."""
    accept_probs = torch.where(blocks.supervised, blocks.spread(acceptance), 1.0)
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

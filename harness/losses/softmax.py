"""An in-place softmax over a tile of logits, which also gives each row's cross-entropy and prediction."""

from typing import NamedTuple

import torch
from torch import Tensor

_WINDOW = 256


class RowScores(NamedTuple):
    """One value per row, without gradient."""

    loss: Tensor  # from `softmax_`, the cross-entropy
    prediction: Tensor  # the most likely token
    top_prob: Tensor


def softmax_(logits: Tensor, labels: Tensor) -> RowScores:
    """Turns float32 `logits` into probabilities. `labels` is [rows, 1]."""
    prediction = argmax(logits)
    gap = logits.gather(1, prediction) - logits.gather(1, labels)
    top_prob = torch.softmax(logits, dim=1, out=logits).gather(1, prediction)
    return RowScores((gap - top_prob.log())[:, 0], prediction[:, 0], top_prob[:, 0])  # q[label] itself may underflow


def argmax(values: Tensor) -> Tensor:
    """[rows, 1]. On a CPU amax is ten times as fast as argmax, so first find the window that holds the maximum."""
    width = values.shape[1]
    if not values.is_cpu or width < 16 * _WINDOW:
        return values.argmax(dim=1, keepdim=True)
    peaks = values.unfold(1, _WINDOW, _WINDOW).amax(dim=2)
    if width % _WINDOW:
        peaks = torch.cat([peaks, values[:, -(width % _WINDOW) :].amax(dim=1, keepdim=True)], dim=1)
    window = (peaks.argmax(dim=1, keepdim=True) * _WINDOW + torch.arange(_WINDOW)).clamp_(max=width - 1)
    return window.gather(1, values.gather(1, window).argmax(dim=1, keepdim=True))

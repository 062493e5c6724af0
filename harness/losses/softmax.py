"""The softmax of a tile of logits, in place, with what the losses report about it."""

from typing import NamedTuple

import torch
from torch import Tensor

_WINDOW = 256


class RowScores(NamedTuple):
    """One value per row, without gradient."""

    loss: Tensor  # from `softmax_`, the cross-entropy
    guess: Tensor  # the most likely token
    top_prob: Tensor

    @classmethod
    def zeros(cls, rows: int, device: torch.device) -> "RowScores":
        return cls(
            *(torch.zeros(rows, dtype=kind, device=device) for kind in (torch.float32, torch.int64, torch.float32))
        )

    def put(self, rows: slice, scores: "RowScores") -> None:
        for whole, part in zip(self, scores, strict=True):
            whole[rows] = part


def softmax_(logits: Tensor, labels: Tensor) -> RowScores:
    """Turns float32 `logits` into probabilities. `labels` is [rows, 1]."""
    guess = argmax(logits)
    gap = logits.gather(1, guess) - logits.gather(1, labels)
    top_prob = torch.softmax(logits, dim=1, out=logits).gather(1, guess)
    return RowScores((gap - top_prob.log())[:, 0], guess[:, 0], top_prob[:, 0])  # q[label] itself may underflow


def argmax(values: Tensor) -> Tensor:
    """[rows, 1]. A CPU finds a maximum ten times as fast as its place, so it first finds the window that holds it."""
    width = values.shape[1]
    if not values.is_cpu or width < 16 * _WINDOW:
        return values.argmax(dim=1, keepdim=True)
    peaks = values.unfold(1, _WINDOW, _WINDOW).amax(dim=2)
    if width % _WINDOW:
        peaks = torch.cat([peaks, values[:, -(width % _WINDOW) :].amax(dim=1, keepdim=True)], dim=1)
    window = (peaks.argmax(dim=1, keepdim=True) * _WINDOW + torch.arange(_WINDOW)).clamp_(max=width - 1)
    return window.gather(1, values.gather(1, window).argmax(dim=1, keepdim=True))

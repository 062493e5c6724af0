"""Log-probabilities of labels under a trainable output matrix, a chunk of positions at a time.

With q = softmax(W h), the gradient of log q[label] in the logits is onehot(label) - q. The logits' memory holds
q and then that gradient, so nothing of size positions x vocabulary outlives a chunk.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.losses.chunks import (
    Buffers,
    add_product,
    chunk_rows,
    chunks,
    manual_autograd,
    product_dtype,
    softmax_,
    tiles,
    with_gradients,
)


class TokenScores(NamedTuple):
    """One value per position."""

    log_prob: Tensor
    correct: Tensor  # whether the label is the most likely token
    collision: Tensor  # the sum of q squared, which WPO needs


def summed_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, chunk_size: int | None
) -> tuple[Tensor, TokenScores]:
    """All positions have equal weight, so the gradient is computed in the forward pass, with no recomputation."""
    work, wants_gradient = _ChunkedLogProbs(hidden, weight, labels, chunk_size), torch.is_grad_enabled()
    with manual_autograd(hidden):
        upstream = torch.full_like(work.scores.log_prob, -1)
        for rows in work.chunks:
            work.score(rows)
            if wants_gradient:
                work.backward_chunk(rows, upstream)
    total = -work.scores.log_prob.sum()
    return with_gradients(total, work.gradients(), [hidden, weight]) if wants_gradient else total, work.scores


def token_scores(hidden: Tensor, weight: Tensor, labels: Tensor, chunk_size: int | None) -> TokenScores:
    """For a loss whose per-token weights are not known yet. Backward recomputes all chunks but the last."""
    return TokenScores(*_ScoreTokens.apply(hidden, weight, labels, chunk_size))


class _ScoreTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, chunk_size: int | None) -> tuple[Tensor, ...]:
        ctx.work = work = _ChunkedLogProbs(hidden, weight, labels, chunk_size)
        with manual_autograd(hidden):
            for rows in work.chunks:
                work.score(rows)
        log_prob, correct, collision = (part.clone() for part in work.scores)
        ctx.mark_non_differentiable(correct, collision)
        return log_prob, correct, collision

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        work: _ChunkedLogProbs = ctx.__dict__.pop("work")
        with manual_autograd(upstream):
            for rows in reversed(work.chunks):
                if rows != work.chunks[-1]:
                    work.score(rows)
                work.backward_chunk(rows, upstream)
        return *work.gradients(), None, None


class _ChunkedLogProbs:
    def __init__(self, hidden: Tensor, weight: Tensor, labels: Tensor, chunk_size: int | None) -> None:
        max_rows, dtype = chunk_rows(chunk_size, weight), product_dtype(hidden)
        self.chunks = list(chunks(len(hidden), max_rows))
        kinds = (torch.float32, torch.bool, torch.float32)
        self.scores = TokenScores(*(hidden.new_zeros(len(hidden), dtype=kind) for kind in kinds))
        self._hidden, self._weight, self._labels = hidden.detach().to(dtype), weight.detach().to(dtype), labels[:, None]
        self._buffers = Buffers(min(max_rows, len(hidden)))
        self._gradients: list[Tensor] = []

    def gradients(self) -> list[Tensor]:
        """Of `hidden` and `weight`. Allocated on first use, since evaluation needs neither."""
        if not self._gradients:
            self._gradients = [torch.zeros_like(part, dtype=torch.float32) for part in (self._hidden, self._weight)]
        return self._gradients

    def score(self, rows: slice) -> None:
        """Scores these rows, and keeps their q - onehot(label) for `backward_chunk`."""
        self._residual = logits = self._buffers.product("logits", self._hidden[rows], self._weight)
        labels, (log_prob, correct, collision) = self._labels[rows], (part[rows] for part in self.scores)
        for tile in tiles(logits):
            q = logits[tile].float()
            ce, prediction, _ = softmax_(q, labels[tile])
            log_prob[tile], correct[tile] = -ce, prediction == labels[tile, 0]
            collision[tile] = torch.linalg.vector_norm(q, dim=1).square()
            logits[tile] = q.scatter_add_(1, labels[tile], q.new_full((len(q), 1), -1))

    def backward_chunk(self, rows: slice, upstream: Tensor) -> None:
        """`upstream` is the gradient of each log-probability. It scales hidden-sized tensors, not the logits."""
        hidden_gradient, weight_gradient = self.gradients()
        scale = -upstream[rows, None]
        hidden_gradient[rows] = scale * (self._residual @ self._weight)
        add_product(weight_gradient, self._residual.T, (scale * self._hidden[rows]).to(self._hidden.dtype))

"""Log-probabilities of labels under an output layer, a chunk of positions at a time.

With q = softmax(W h), the gradient of log q[label] in the logits is onehot(label) - q, times the slope of any cap.
The logits' memory holds q and then that gradient, so nothing of size positions x vocabulary outlives a chunk.
"""

from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.distributed.device import FastPath, probe_tensors
from harness.losses import kernels
from harness.losses.chunks import (
    Buffers,
    RowScores,
    add_product,
    chunk_rows,
    chunks,
    manual_autograd,
    probe_rows,
    product_dtype,
    softmax_,
    tiles,
    with_gradients,
)
from harness.models.head import OutputHead, cap_slope


class TokenScores(NamedTuple):
    """One value per position."""

    log_prob: Tensor
    correct: Tensor  # whether the label is the most likely token
    collision: Tensor  # the sum of q squared, which WPO needs; empty unless asked for


class _HeadOptions(NamedTuple):
    chunk_size: int | None
    fused: bool = False
    collision: bool = False


def summed_cross_entropy(
    hidden: Tensor, head: OutputHead, labels: Tensor, chunk_size: int | None, *, fused: bool = False
) -> tuple[Tensor, TokenScores]:
    """All positions have equal weight, so the gradient is computed in the forward pass, with no recomputation."""
    work = _ChunkedLogProbs(hidden, head, labels, _HeadOptions(chunk_size, fused))
    wants_gradient = torch.is_grad_enabled()
    with manual_autograd(hidden):
        upstream = torch.full_like(work.scores.log_prob, -1)
        for rows in work.chunks:
            work.score(rows)
            if wants_gradient:
                work.backward_chunk(rows, upstream)
    total = -work.scores.log_prob.sum()
    if wants_gradient:
        inputs = [each for each in (hidden, head.weight, head.bias) if each is not None]
        total = with_gradients(total, work.gradients()[: len(inputs)], inputs)
    return total, work.scores


def token_scores(
    hidden: Tensor,
    head: OutputHead,
    labels: Tensor,
    chunk_size: int | None,
    *,
    fused: bool = False,
    collision: bool = False,
) -> TokenScores:
    """For a loss whose per-token weights are not known yet. Backward recomputes all chunks but the last."""
    return TokenScores(*_ScoreTokens.apply(hidden, *head, labels, _HeadOptions(chunk_size, fused, collision)))


def fused_head_path(vocabulary: int, cap: float | None, *, collision: bool) -> FastPath:
    def probe(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        rows = probe_rows(device)
        inputs = [part.requires_grad_() for part in probe_tensors([(rows, 8), (vocabulary, 8)], device, dtype)]
        labels = torch.arange(rows, device=device) * (vocabulary - 1) // (rows - 1)
        scores = token_scores(
            inputs[0], OutputHead(inputs[1], None, cap), labels, rows, fused=path.enabled, collision=collision
        )
        return [*scores, *torch.autograd.grad(scores.log_prob.sum(), inputs)]

    path = kernels.head_path(probe)
    return path


class _ScoreTokens(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        cap: float | None,
        labels: Tensor,
        options: _HeadOptions,
    ) -> tuple[Tensor, ...]:
        ctx.work = work = _ChunkedLogProbs(hidden, OutputHead(weight, bias, cap), labels, options)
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
        return *work.gradients(), None, None, None


class _ChunkedLogProbs:
    def __init__(self, hidden: Tensor, head: OutputHead, labels: Tensor, options: _HeadOptions) -> None:
        weight, self._head = head.weight, head
        max_rows, dtype, count = chunk_rows(options.chunk_size, weight), product_dtype(hidden), len(hidden)
        self.chunks = list(chunks(count, max_rows))
        zeros = partial(hidden.new_zeros, dtype=torch.float32)
        self.scores = TokenScores(zeros(count), zeros(count, dtype=torch.bool), zeros(count * options.collision))
        self._hidden, self._weight, self._labels = hidden.detach().to(dtype), weight.detach().to(dtype), labels[:, None]
        self._options, self._trains_weight = options, weight.requires_grad
        self._buffers = Buffers(min(max_rows, count))
        self._weight_gradient: Tensor | None = None
        self._bias_gradient = zeros(len(weight)) if head.bias is not None and head.bias.requires_grad else None

    @cached_property
    def _hidden_gradient(self) -> Tensor:
        return torch.empty_like(self._hidden, dtype=torch.float32)

    def gradients(self) -> list[Tensor | None]:
        """Of `hidden`, the weight and the bias, once every chunk has had its `backward_chunk`."""
        if self._trains_weight and not self.chunks:
            self._weight_gradient = torch.zeros_like(self._weight)
        return [self._hidden_gradient, self._weight_gradient, self._bias_gradient]

    def score(self, rows: slice) -> None:
        """Scores these rows, and keeps their q - onehot(label) for `backward_chunk`."""
        self._residual = logits = self._buffers.product("logits", self._hidden[rows], self._weight)
        labels, (log_prob, correct, collision) = self._labels[rows], (part[rows] for part in self.scores)
        for tile in [slice(None)] if self._options.fused else tiles(logits):
            scores, squares = (self._fused if self._options.fused else self._plain)(logits[tile], labels[tile])
            log_prob[tile], correct[tile] = -scores.loss, scores.prediction == labels[tile, 0]
            if squares is not None:
                collision[tile] = squares

    def _plain(self, logits: Tensor, labels: Tensor) -> tuple[RowScores, Tensor | None]:
        q, cap = self._head.finish_(logits.float()), self._head.cap
        slope = cap_slope(q, cap) if cap else None
        scores = softmax_(q, labels)
        squares = torch.linalg.vector_norm(q, dim=1).square() if self._options.collision else None
        q.scatter_add_(1, labels, q.new_full((len(q), 1), -1))
        logits.copy_(q if slope is None else q.mul_(slope))
        return scores, squares

    def _fused(self, logits: Tensor, labels: Tensor) -> tuple[RowScores, Tensor | None]:
        ones = logits.new_ones(len(logits), dtype=torch.float32)
        if self._head.bias is not None:
            logits += self._head.bias
        return kernels.cross_entropy_(logits, labels, ones, cap=self._head.cap, collision=self._options.collision)

    def backward_chunk(self, rows: slice, upstream: Tensor) -> None:
        """`upstream` is the gradient of each log-probability. It scales hidden-sized tensors, not the logits."""
        scale = -upstream[rows, None]
        self._hidden_gradient[rows] = scale * (self._residual @ self._weight)
        if self._bias_gradient is not None:
            add_product(self._bias_gradient[None], scale.T.to(self._residual.dtype), self._residual)
        if self._trains_weight:
            factors = self._residual.T, (scale * self._hidden[rows]).to(self._hidden.dtype)
            if self._weight_gradient is None:
                self._weight_gradient = torch.mm(*factors).float()
            else:
                add_product(self._weight_gradient, *factors)

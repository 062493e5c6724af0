"""The elementwise work of the vocabulary heads, as whole functions that `torch.compile` fuses into a few kernels.

Each takes a chunk of logits, computes in float32, and overwrites the logits with their gradient.
The heads' own in-place code is the plain form. `labels` is [rows, 1], and weights are [rows].
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from harness.distributed.device import FUSED, FastPath, compiled, is_simulated
from harness.losses.chunks import RowScores
from harness.models.head import cap_slope
from harness.trace import scope

P = ParamSpec("P")
T = TypeVar("T")


def head_path(probe: Callable[[torch.device, torch.dtype], Sequence[Tensor]]) -> FastPath:
    note = "A compiled head counts as one operator a chunk, and as storing nothing between its kernels."
    return FastPath("the vocabulary head", probe, in_simulation=note)


def fused(function: Callable[P, T]) -> Callable[P, T]:
    fast = compiled(function)

    @wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        if is_simulated():
            with scope(FUSED):
                return function(*arguments, **options)
        return fast(*map(_with_any_rows, arguments), **options)

    return call


def _with_any_rows(argument: Any) -> Any:
    """So that one compilation serves every chunk. The compiler would also specialise on the base of a view."""
    if isinstance(argument, Tensor):
        torch._dynamo.maybe_mark_dynamic(argument := argument.detach(), 0)
    return argument


@fused
def cross_entropy_(
    logits: Tensor, labels: Tensor, weights: Tensor, *, cap: float | None = None, collision: bool = False
) -> tuple[RowScores, Tensor | None]:
    """`logits` are before any `cap`. With `collision`, also returns each row's sum of q squared."""
    z = cap * torch.tanh(logits.float() / cap) if cap else logits.float()
    q, is_label, scores = _softmax(z, labels)
    squares = q.square().sum(dim=1) if collision else None
    logits.copy_(weights[:, None] * (q - is_label) * (cap_slope(z, cap) if cap else 1))
    return scores, squares


@fused
def mixed_cross_entropy_(
    base: Tensor, added: Tensor, labels: Tensor, final_weights: Tensor, base_weights: Tensor
) -> tuple[RowScores, RowScores]:
    """Of base + added, and of base alone."""
    final_q, is_label, final_scores = _softmax(base.float() + added.float(), labels)
    base_q, _, base_scores = _softmax(base.float(), labels)
    final_gradient = final_weights[:, None] * (final_q - is_label)
    base.copy_(final_gradient + base_weights[:, None] * (base_q - is_label))
    added.copy_(final_gradient)
    return final_scores, base_scores


@fused
def distil_(
    logits: Tensor,
    added: Tensor,
    teacher: Tensor,  # [sources, target vocabulary]
    source_of: Tensor,
    tokens: Tensor | None,  # the draft's vocabulary
    labels: Tensor,
    ce_weights: Tensor,
    l1_weights: Tensor,
) -> tuple[RowScores, RowScores]:
    """CE and L1 of logits + added. The teacher's `loss` is the L1 distance."""
    peak, prediction = teacher.float().max(dim=1, keepdim=True)
    total = (teacher.float() - peak).exp().sum(dim=1, keepdim=True)
    rows = teacher[source_of] if tokens is None else teacher[source_of[:, None], tokens]
    p = (rows.float() - peak[source_of]).exp() / total[source_of]
    q, is_label, scores = _softmax(logits.float() + added.float(), labels)
    distance = (q - p).abs().sum(dim=1) + (0 if tokens is None else 1 - p.sum(dim=1))  # where q is 0, |q - p| is p
    sign = (q - p).sign()
    l1_gradient = q * (sign - (sign * q).sum(dim=1, keepdim=True))
    logits.copy_(ce_weights[:, None] * (q - is_label) + l1_weights[:, None] * l1_gradient)
    return scores, RowScores(distance, prediction[source_of, 0], 1 / total[source_of, 0])


def _softmax(z: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, RowScores]:
    """q, onehot(label) and the scores. The label's logit is found by a sum: a gather would keep z from being reused."""
    is_label = torch.arange(z.shape[1], device=z.device) == labels
    peak, prediction = z.max(dim=1, keepdim=True)
    total = (z - peak).exp().sum(dim=1, keepdim=True)
    loss = torch.where(is_label, peak - z, 0).sum(dim=1) + total.log()[:, 0]
    return (z - peak).exp() / total, is_label.float(), RowScores(loss, prediction[:, 0], 1 / total[:, 0])

"""Sinkhorn-Knopp targets over the rows of all ranks together, however unevenly they are spread.

The matrix is exponentiated once, and the iterations change only a scale per row and one per column:

    E_ik = exp((Z_ik - m_k - r_i) / temperature)      m_k: the largest logit of column k on any rank
    u_i  = exp(r_i / temperature)                     r_i: the largest of Z_ik - m_k in row i
    repeat:  v = (N / K) / (sum over ranks of E^T u),  u = 1 / (E v)
    target_ik = u_i E_ik v_k

Every row and every column of E holds a 1, so nothing overflows and no sum is 0.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from harness.losses.chunks import empty_matrix, manual_autograd, tiles


class Ranks(Protocol):
    """In-place all-reduces. `World` implements it."""

    def sum(self, tensor: Tensor) -> Tensor: ...

    def max(self, tensor: Tensor) -> Tensor: ...


def sinkhorn(
    logits: Tensor,
    temperature: float,
    iterations: int = 3,
    *,
    group: "dist.ProcessGroup | Ranks | None" = None,
    overwrite: bool = False,
) -> Tensor:
    """This rank's rows of the balanced targets, [rows, prototypes], each summing to 1. They carry no gradient.

    With Q = exp(logits / temperature) over the rows of all ranks, each iteration divides every column by its sum, then
    every row by its sum. Every rank of `group` must call, even with 0 rows; if none has any, all raise `ValueError`.
    `group` defaults to the default process group; without one, only this process's rows are used.

    The result is float32, or float64 for float64 logits. `overwrite` reuses the logits' memory if the dtypes match.
    """
    if logits.ndim != 2 or not logits.shape[1]:
        raise ValueError(f"logits must have the shape [rows, prototypes], not {list(logits.shape)}.")
    if not 0 < temperature < math.inf or iterations < 1:
        raise ValueError(f"temperature must be above 0 and iterations at least 1, not {temperature} and {iterations}.")
    ranks = _Reducer(group) if group is None or isinstance(group, dist.ProcessGroup) else group
    with manual_autograd(logits):
        matrix, dtype = logits.detach(), torch.promote_types(logits.dtype, torch.float32)
        if not overwrite or dtype != logits.dtype:
            matrix = empty_matrix(logits, len(logits), logits.shape[1], dtype).copy_(logits)
        zeros = matrix.new_zeros(matrix.shape[1])
        columns = column_scales(lambda: [matrix], zeros, temperature, iterations, ranks, kept=True)
        if not len(matrix) and columns.rows.item() == 0:  # a rank with rows skips this host sync
            raise ValueError("Sinkhorn needs at least one row on some rank, but every rank has none.")
        for rows in tiles(matrix):
            tile = matrix[rows].mul_(columns.scale)
            tile.mul_(tile.sum(1, keepdim=True).reciprocal_())
    return matrix


class Columns(NamedTuple):
    """A row's target is proportional to exp((logits - peak) / temperature) x scale."""

    peak: Tensor
    scale: Tensor
    rows: Tensor  # their number on all ranks; without any, `scale` is NaN


def column_scales(
    blocks: Callable[[], Iterable[Tensor]],
    like: Tensor,
    temperature: float,
    iterations: int,
    ranks: Ranks,
    *,
    kept: bool,
) -> Columns:
    """The column scales shared by all ranks, in `iterations + 1` all-reduces of one row, shaped like `like`.

    Each call of `blocks` yields this rank's logits, a block of rows at a time, and they are overwritten. If they are
    `kept` between calls, they end up holding E. Otherwise each call recomputes them, and the full matrix never exists.
    """
    peak, count = torch.full_like(like, -math.inf), 0
    for block in blocks():
        count += len(block)
        for rows in tiles(block):
            torch.maximum(peak, block[rows].amax(0), out=peak)
    ranks.max(peak)

    scale = like
    for iteration in range(iterations):
        pooled = torch.cat([torch.zeros_like(like), like.new_full((1,), count)])
        sums, total = pooled[:-1], pooled[-1]
        for block in blocks():
            for rows in tiles(block):
                tile = block[rows]
                if iteration == 0 or not kept:
                    row_scale = _exponentiate(tile, peak, temperature)
                if iteration > 0:
                    row_scale = torch.mv(tile, scale).reciprocal_()
                sums.addmv_(tile.T, row_scale)
        ranks.sum(pooled)
        scale = total / len(like) / sums
    return Columns(peak, scale, total)


def _exponentiate(tile: Tensor, peak: Tensor, temperature: float) -> Tensor:
    """Turns logits into E, and returns the first u."""
    row_peak = tile.sub_(peak).clamp_(min=torch.finfo(tile.dtype).min).amax(1, keepdim=True)
    tile.sub_(row_peak).mul_(math.log2(math.e) / temperature).exp2_()  # on AMD, MKL's exp takes four times as long
    return row_peak[:, 0].div(temperature).exp_()


@dataclass(frozen=True)
class _Reducer:
    group: "dist.ProcessGroup | None"

    def sum(self, tensor: Tensor) -> Tensor:
        return self._reduce(tensor, dist.ReduceOp.SUM)

    def max(self, tensor: Tensor) -> Tensor:
        return self._reduce(tensor, dist.ReduceOp.MAX)

    def _reduce(self, tensor: Tensor, operation: Any) -> Tensor:
        if self.group is not None or dist.is_initialized():
            dist.all_reduce(tensor, operation, group=self.group)
        return tensor

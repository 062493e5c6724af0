"""Helpers for computing logits in chunks, so that memory scales with a chunk and not with positions x vocabulary.

A chunk is the rows of one matrix product: large enough for the product to run at full speed. A tile is the
rows of a chunk that go through all elementwise steps together: on a CPU, few enough to stay in cache.
"""

import ctypes
import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.distributed.device import is_cpu

_CPU_CHUNK_ELEMENTS = 2**24
_ACCELERATOR_CHUNK_ELEMENTS = 2**28
_CPU_TILE_ELEMENTS = 2**18
_MIN_CHUNK_ROWS = 128
_HUGE_PAGES_FROM_BYTES = 2**25  # glibc maps so large a block afresh each time
_ACCELERATOR_PROBE_ROWS = 512  # the compiler tunes its kernels for the first shape that it sees


def chunk_rows(requested: int | None, weight: Tensor) -> int:
    """`weight` is the [vocabulary, hidden] output matrix."""
    elements = _CPU_CHUNK_ELEMENTS if is_cpu(weight.device) else _ACCELERATOR_CHUNK_ELEMENTS
    return requested or max(_MIN_CHUNK_ROWS, elements // len(weight))


def probe_rows(device: torch.device) -> int:
    return 24 if is_cpu(device) else _ACCELERATOR_PROBE_ROWS


def chunks(count: int, limit: int) -> Iterator[slice]:
    """Near-equal slices of at most `limit` rows. A short last one would waste a whole pass over the weight."""
    pieces = -(-count // limit)
    return (slice(count * piece // pieces, count * (piece + 1) // pieces) for piece in range(pieces))


def tiles(logits: Tensor) -> Iterator[slice]:
    rows, vocabulary = logits.shape
    return chunks(rows, max(1, _CPU_TILE_ELEMENTS // vocabulary if is_cpu(logits.device) else rows))


def product_dtype(like: Tensor) -> torch.dtype:
    """The dtype in which autocast would multiply matrices here."""
    device = like.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else like.dtype


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, where `total` may be of higher precision than the factors."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right


@contextmanager
def manual_autograd(like: Tensor) -> Iterator[None]:
    """No autograd and no autocast: the code inside chooses every dtype and forms its own gradients."""
    with torch.no_grad(), torch.autocast(like.device.type, enabled=False):
        yield


def empty_matrix(like: Tensor, rows: int, columns: int, dtype: torch.dtype | None = None) -> Tensor:
    """On a CPU a large one asks for huge pages: faulting in small ones takes as long as a few passes over it."""
    matrix = like.new_empty(rows, columns, dtype=dtype)
    is_real = type(matrix) is Tensor and matrix.is_cpu and not torch.compiler.is_compiling()
    if is_real and matrix.nbytes >= _HUGE_PAGES_FROM_BYTES:
        start = ctypes.c_void_p(matrix.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(matrix.nbytes), mmap.MADV_HUGEPAGE)  # only a hint
    return matrix


class Buffers:
    """Buffers reused by every chunk or tile, since allocating fresh pages of this size is slow on a CPU."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._by_name: dict[str, Tensor] = {}

    def product(self, name: str, rows: Tensor, weight: Tensor) -> Tensor:
        """rows @ weight.T"""
        if name not in self._by_name:
            self._by_name[name] = empty_matrix(rows, self._rows, len(weight))
        return torch.mm(rows, weight.T, out=self._by_name[name][: len(rows)])

    def like(self, name: str, tile: Tensor) -> Tensor:
        if name not in self._by_name or len(self._by_name[name]) < len(tile):
            self._by_name[name] = tile.new_empty(tile.shape)
        return self._by_name[name][: len(tile)]


def with_gradients(value: Tensor, gradients: Sequence[Tensor | None], inputs: Sequence[Tensor]) -> Tensor:
    """Attach precomputed `gradients` of `inputs` to `value`: a scalar, or one value per row of a single input."""
    return _KnownGradients.apply(value, list(gradients), *inputs)


class _KnownGradients(torch.autograd.Function):
    """The weights are inputs of the function, or DDP and FSDP would not see their gradients."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor | None], *inputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.__dict__.pop("gradients")  # scaled in place, so a second backward must fail
        return None, None, *(None if each is None else each.mul_(upstream[..., None]) for each in gradients)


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
    if not is_cpu(values.device) or width < 16 * _WINDOW:
        return values.argmax(dim=1, keepdim=True)
    peaks = values.unfold(1, _WINDOW, _WINDOW).amax(dim=2)
    if width % _WINDOW:
        peaks = torch.cat([peaks, values[:, -(width % _WINDOW) :].amax(dim=1, keepdim=True)], dim=1)
    window = (peaks.argmax(dim=1, keepdim=True) * _WINDOW + torch.arange(_WINDOW)).clamp_(max=width - 1)
    return window.gather(1, values.gather(1, window).argmax(dim=1, keepdim=True))

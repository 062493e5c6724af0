"""How vocabulary-sized work is cut up, so that memory follows a chunk and not positions x vocabulary.

A chunk is the rows of one matrix product: large enough for the product to run at full speed. A tile is the
rows of a chunk that go through all elementwise steps together: on a CPU, few enough to stay in cache.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

_CPU_CHUNK_ELEMENTS = 2**24
_ACCELERATOR_CHUNK_ELEMENTS = 2**28
_CPU_TILE_ELEMENTS = 2**18
_FEWEST_CHUNK_ROWS = 128


def chunk_rows(requested: int | None, weight: Tensor) -> int:
    """`weight` is the [vocabulary, hidden] output matrix."""
    elements = _CPU_CHUNK_ELEMENTS if weight.is_cpu else _ACCELERATOR_CHUNK_ELEMENTS
    return requested or max(_FEWEST_CHUNK_ROWS, elements // len(weight))


def chunks(count: int, most: int) -> Iterator[slice]:
    """Near-equal slices of at most `most` rows. A short last one would waste a whole pass over the weight."""
    pieces = -(-count // most)
    return (slice(count * piece // pieces, count * (piece + 1) // pieces) for piece in range(pieces))


def tiles(logits: Tensor) -> Iterator[slice]:
    rows, vocabulary = logits.shape
    return chunks(rows, max(1, _CPU_TILE_ELEMENTS // vocabulary) if logits.is_cpu else rows)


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

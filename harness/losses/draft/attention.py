"""Draft attention. A slot attends to its document's context strictly before the anchor, and to its whole block."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad, scaled_dot_product_attention

from harness.distributed.device import compiled, is_cpu, is_simulated
from harness.losses.chunks import chunks
from harness.losses.draft.blocks import Blocks

_CPU_GROUP_SLOTS = 128
_ACCELERATOR_GROUP_SLOTS = 1024
_TILE = 128  # FlexAttention's
_NO_DECODING: Any = {"BACKEND": "TRITON"}  # a micro-batch with few slots must not take another, unprobed kernel
_compiled_flex_attention = compiled(flex_attention, dynamic=True)


class KeysValues(NamedTuple):
    keys: Tensor  # [key/value heads, rows, head size]
    values: Tensor


class Attend(Protocol):
    def __call__(self, layer: int, queries: Tensor, context: KeysValues, own: KeysValues) -> Tensor:
        """`queries` and the result are [heads, slots, head size]; `own` has the same slots."""


class GroupedAttention:
    """Runs SDPA on a few neighbouring blocks at a time.

    One mask over all slots would cost slots x (context + slots). A group needs only the context before its last
    anchor, and only its own slots.
    """

    def __init__(self, blocks: Blocks) -> None:
        size, device = blocks.supervised.shape[1], blocks.anchors.device
        group_blocks = max(1, (_CPU_GROUP_SLOTS if is_cpu(device) else _ACCELERATOR_GROUP_SLOTS) // size)
        self._contexts: list[slice] = []
        counts = []
        for start, anchors in blocks.documents:
            for group in chunks(len(anchors), group_blocks):
                self._contexts.append(slice(start, start + int(anchors[group.stop - 1])))
                counts.append(group.stop - group.start)
        self._slots = [count * size for count in counts]
        self._masks = [
            _attention_mask(anchors, context, size)
            for anchors, context in zip(blocks.anchors.split(counts), self._contexts, strict=True)
        ]

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # the groups differ in every batch
    def __call__(self, layer: int, queries: Tensor, context: KeysValues, own: KeysValues) -> Tensor:
        if not is_cpu(queries.device):  # CUDA's kernels for a mask lack GQA, but for one that stores all the scores
            repeats = len(queries) // len(own.keys)
            context, own = (
                KeysValues(*(part.repeat_interleave(repeats, dim=0) for part in each)) for each in (context, own)
            )
        shares_heads = len(own.keys) < len(queries)
        per_group = (part.split(self._slots, dim=1) for part in (queries, *own))
        results = []
        for rows, mask, query, own_keys, own_values in zip(self._contexts, self._masks, *per_group, strict=True):
            keys = torch.cat([context.keys[:, rows], own_keys], dim=1)
            values = torch.cat([context.values[:, rows], own_values], dim=1)
            results.append(
                scaled_dot_product_attention(query[None], keys[None], values[None], mask, enable_gqa=shares_heads)
            )
        return torch.cat(results, dim=2)[0]


def _attention_mask(anchors: Tensor, context: slice, block_size: int) -> Tensor:
    """[slots, context + slots]. A slot always attends to itself, so no row is fully masked."""
    block_of_slot = torch.arange(len(anchors) * block_size, device=anchors.device) // block_size
    positions = torch.arange(context.start, context.stop, device=anchors.device)
    return torch.cat([positions < anchors[block_of_slot, None], block_of_slot == block_of_slot[:, None]], dim=1)


class BlockSparseAttention:
    """The same mask in one FlexAttention call, which skips fully masked tiles. It has no backward on a CPU."""

    def __init__(self, blocks: Blocks, positions: Tensor) -> None:
        """`positions` gives each context row's position in its document."""
        size, anchors = blocks.supervised.shape[1], blocks.anchors
        own = len(positions) + size * torch.arange(len(anchors), device=anchors.device)
        ranges = torch.stack([anchors - positions[anchors], anchors, own, own + size])
        self.mask = _block_mask(ranges.repeat_interleave(size, dim=1).int(), len(positions) + size * len(anchors))
        context_seen = sum(int(found.sum()) for _, found in blocks.documents) // len(anchors)
        self._mean_keys = context_seen + 2 * _TILE  # a slot's own tile, and what rounding to tiles adds

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # it has its own compilation, for any shape
    def __call__(self, layer: int, queries: Tensor, context: KeysValues, own: KeysValues) -> Tensor:
        dtype = own.values.dtype  # queries and keys come out of their norms in float32
        queries = queries.to(dtype)[None]
        keys, values = (torch.cat(parts, dim=1).to(dtype)[None] for parts in zip(context, own, strict=True))
        if is_simulated():  # FlexAttention cannot run on fake tensors. This keeps as much, and computes about as much
            seen = (part[:, :, : self._mean_keys] for part in (keys, values))
            return scaled_dot_product_attention(queries, next(seen), next(seen), enable_gqa=True)[0]
        attend: Any = _compiled_flex_attention if queries.is_cuda else flex_attention
        result = attend(queries, keys, values, block_mask=self.mask, enable_gqa=True, kernel_options=_NO_DECODING)
        return result[0]


def _block_mask(ranges: Tensor, keys: int) -> BlockMask:
    """`ranges` is [4, slots]: the start and end of each slot's context, and of its own block.

    The tiles follow from those, so no [slots, keys] mask is formed.
    """
    start, end, own_start, own_end = (row.clone() for row in ranges)

    def visible(_batch: Tensor, _head: Tensor, slot: Tensor, key: Tensor) -> Tensor:
        return ((key >= start[slot]) & (key < end[slot])) | ((key >= own_start[slot]) & (key < own_end[slot]))

    first_keys = torch.arange(0, keys, _TILE, device=ranges.device)
    within = (ranges[..., None] - first_keys).clamp(0, _TILE)  # [4, slots, key tiles]
    seen = pad(within[1] - within[0] + within[3] - within[2], (0, 0, 0, -len(start) % _TILE))
    pairs = seen.unflatten(0, (-1, _TILE)).sum(dim=1)[None, None]
    partly, wholly = _listed((pairs > 0) & (pairs < _TILE**2)), _listed(pairs == _TILE**2)
    return BlockMask.from_kv_blocks(*partly, *wholly, _TILE, visible, seq_lengths=(len(start), keys))


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """How many tiles of each row are set, and the indices with those first."""
    return tiles.sum(dim=-1).int(), tiles.int().argsort(dim=-1, descending=True, stable=True).int()


def attention_for(blocks: Blocks, positions: Tensor, *, flex: bool) -> Attend:
    return BlockSparseAttention(blocks, positions) if flex else GroupedAttention(blocks)

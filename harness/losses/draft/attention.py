"""Draft attention. A slot attends to its document's context strictly before the anchor, and to its whole block."""

from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from harness.losses.chunks import chunks
from harness.losses.draft.blocks import Blocks

_CPU_GROUP_SLOTS = 128
_ACCELERATOR_GROUP_SLOTS = 1024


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
        group_blocks = max(1, (_CPU_GROUP_SLOTS if device.type == "cpu" else _ACCELERATOR_GROUP_SLOTS) // size)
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
        per_group = (part.split(self._slots, dim=1) for part in (queries, *own))
        results = []
        for rows, mask, query, own_keys, own_values in zip(self._contexts, self._masks, *per_group, strict=True):
            keys = torch.cat([context.keys[:, rows], own_keys], dim=1)
            values = torch.cat([context.values[:, rows], own_values], dim=1)
            results.append(scaled_dot_product_attention(query[None], keys[None], values[None], mask, enable_gqa=True))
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
        size, context_rows = blocks.supervised.shape[1], len(positions)
        ends = blocks.anchors.repeat_interleave(size)
        starts = ends - positions[ends]

        def visible(_batch: Tensor, _head: Tensor, slot: Tensor, key: Tensor) -> Tensor:
            own_block = (key >= context_rows) & ((key - context_rows) // size == slot // size)
            return own_block | ((key >= starts[slot]) & (key < ends[slot]))

        self._mask = create_block_mask(visible, None, None, len(ends), context_rows + len(ends), ends.device)

    def __call__(self, layer: int, queries: Tensor, context: KeysValues, own: KeysValues) -> Tensor:
        dtype = own.values.dtype  # queries and keys come out of their norms in float32
        keys, values = (torch.cat(parts, dim=1).to(dtype)[None] for parts in zip(context, own, strict=True))
        attend = _compiled_flex_attention() if queries.is_cuda else flex_attention
        result: Any = attend(queries.to(dtype)[None], keys, values, block_mask=self._mask, enable_gqa=True)
        return result[0]


def attention_for(choice: str, blocks: Blocks, positions: Tensor) -> Attend:
    use_flex = choice == "flex" or (choice == "auto" and positions.is_cuda)
    return BlockSparseAttention(blocks, positions) if use_flex else GroupedAttention(blocks)


@cache
def _compiled_flex_attention() -> Any:
    return torch.compile(flex_attention, dynamic=True)

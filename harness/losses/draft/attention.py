"""Draft attention. A slot attends to its document's context strictly before its block, and to the block's slots."""

from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad, scaled_dot_product_attention

from harness.distributed.device import compiled, is_cpu, is_simulated
from harness.losses.chunks import chunks
from harness.losses.draft.architecture import Architecture
from harness.losses.draft.blocks import Blocks

Mask = TypeVar("Mask")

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
        """`queries` and the result are [heads, blocks x queries, head size].

        `own` has each block's slots so far, and the queries are those of the last of them: all in a block draft,
        and one in a step of EAGLE-3.
        """


class Pattern(NamedTuple):
    """What the queries of one call may see."""

    queries: int  # of each block
    own: int
    window: int | None
    window_from_anchor: bool
    causal: bool
    lead: int

    @classmethod
    def of(cls, shape: Architecture, layer: int, queries: int, own: int) -> "Pattern":
        return cls(
            queries, own, shape.window(layer), shape.window_from_anchor, layer in shape.causal_layers, shape.lead
        )

    def ranges(self, anchors: Tensor, document_starts: Tensor) -> Tensor:
        """[3, blocks, queries]: the start and end of each query's context, and how many own slots it sees."""
        slots = torch.arange(self.own - self.queries, self.own, device=anchors.device)
        start, end = document_starts[:, None], torch.maximum(anchors - self.lead, document_starts)[:, None]
        if self.window:
            last = anchors[:, None] - 1 if self.window_from_anchor else end + slots
            start = (last + 1 - self.window).clamp(start, end)
        return torch.stack(
            torch.broadcast_tensors(start, end, slots + 1 if self.causal else slots[-1:].expand_as(slots) + 1)
        )


class _BatchAttention(Generic[Mask]):
    """For a micro-batch. Layers with the same pattern share a mask."""

    def __init__(self, shape: Architecture, blocks: Blocks, positions: Tensor) -> None:
        """`positions` gives each context row's position in its document."""
        self._shape, self._blocks, self._rows = shape, blocks, len(positions)
        self._document_starts = blocks.anchors - positions[blocks.anchors]
        self._masks: dict[Pattern, Mask] = {}

    def mask(self, layer: int, queries: int, own: int) -> Mask:
        """`queries` and `own` count the slots of all blocks."""
        anchors = self._blocks.anchors
        pattern = Pattern.of(self._shape, layer, queries // len(anchors), own // len(anchors))
        if pattern not in self._masks:
            self._masks[pattern] = self._new_mask(pattern, pattern.ranges(anchors, self._document_starts))
        return self._masks[pattern]

    def _new_mask(self, pattern: Pattern, ranges: Tensor) -> Mask:
        raise NotImplementedError


class _BlockGroup(NamedTuple):
    context: slice
    own: int
    visible: Tensor  # [queries, context + own]. A slot always attends to itself, so no row is fully masked


class GroupedAttention(_BatchAttention[list[_BlockGroup]]):
    """Runs SDPA on a few neighbouring blocks at a time.

    One mask over all slots would cost slots x (context + slots). A group needs only the context before its last
    anchor, and only its own slots.
    """

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # the groups differ in every batch
    def __call__(self, layer: int, queries: Tensor, context: KeysValues, own: KeysValues) -> Tensor:
        groups = self.mask(layer, queries.shape[1], own.keys.shape[1])
        if not is_cpu(queries.device):  # CUDA's kernels for a mask lack GQA, but for one that stores all the scores
            repeats = len(queries) // len(own.keys)
            context, own = (
                KeysValues(*(part.repeat_interleave(repeats, dim=0) for part in each)) for each in (context, own)
            )
        shares_heads = len(own.keys) < len(queries)
        split_queries = queries.split([len(group.visible) for group in groups], dim=1)
        split_own = (part.split([group.own for group in groups], dim=1) for part in own)
        results = []
        for (rows, _, mask), query, own_keys, own_values in zip(groups, split_queries, *split_own, strict=True):
            keys = torch.cat([context.keys[:, rows], own_keys], dim=1)
            values = torch.cat([context.values[:, rows], own_values], dim=1)
            results.append(
                scaled_dot_product_attention(query[None], keys[None], values[None], mask, enable_gqa=shares_heads)
            )
        return torch.cat(results, dim=2)[0]

    def _new_mask(self, pattern: Pattern, ranges: Tensor) -> list[_BlockGroup]:
        device, groups, done = ranges.device, [], 0
        group_blocks = max(1, (_CPU_GROUP_SLOTS if is_cpu(device) else _ACCELERATOR_GROUP_SLOTS) // pattern.queries)
        for document, anchors in self._blocks.documents:
            for group in chunks(len(anchors), group_blocks):
                first = max(0, int(anchors[group.start]) - pattern.window) if pattern.window else 0
                context = slice(document + first, document + int(anchors[group.stop - 1]))
                start, end, seen = ranges[:, done + group.start : done + group.stop, :, None]
                rows = torch.arange(context.start, context.stop, device=device)
                slots = torch.arange(len(start) * pattern.own, device=device)
                in_block = slots - slots[:: pattern.own, None, None]
                visible = torch.cat([(rows >= start) & (rows < end), (in_block >= 0) & (in_block < seen)], dim=2)
                groups.append(_BlockGroup(context, len(slots), visible.flatten(0, 1)))
            done += len(anchors)
        return groups


class BlockSparseAttention(_BatchAttention[BlockMask]):
    """The same mask in one FlexAttention call, which skips fully masked tiles. It has no backward on a CPU."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # it has its own compilation, for any shape
    def __call__(self, layer: int, queries: Tensor, context: KeysValues, own: KeysValues) -> Tensor:
        mask = self.mask(layer, queries.shape[1], own.keys.shape[1])
        dtype = own.values.dtype  # queries and keys come out of their norms in float32
        queries = queries.to(dtype)[None]
        keys, values = (torch.cat(parts, dim=1).to(dtype)[None] for parts in zip(context, own, strict=True))
        if is_simulated():  # FlexAttention cannot run on fake tensors. This keeps as much, and computes about as much
            seen = (part[:, :, : self._mean_keys(layer)] for part in (keys, values))
            return scaled_dot_product_attention(queries, next(seen), next(seen), enable_gqa=True)[0]
        attend: Any = _compiled_flex_attention if queries.is_cuda else flex_attention
        return attend(queries, keys, values, block_mask=mask, enable_gqa=True, kernel_options=_NO_DECODING)[0]

    def _new_mask(self, pattern: Pattern, ranges: Tensor) -> BlockMask:
        start, end, seen = ranges
        own = self._rows + pattern.own * torch.arange(len(start), device=ranges.device)[:, None].expand_as(seen)
        keys = self._rows + pattern.own * len(start)
        return _block_mask(torch.stack([start, end, own, own + seen]).flatten(1).int(), keys)

    def _mean_keys(self, layer: int) -> int:
        seen = sum(
            int(found.clip(max=self._shape.window(layer) or self._rows).sum()) for _, found in self._blocks.documents
        )
        return seen // len(self._blocks.anchors) + 2 * _TILE  # a slot's own tile, and what rounding to tiles adds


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


def attention_for(shape: Architecture, blocks: Blocks, positions: Tensor, *, flex: bool) -> Attend:
    return (BlockSparseAttention if flex else GroupedAttention)(shape, blocks, positions)

"""A transformer block that takes crops of all sizes at once, with stochastic depth as an input."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from harness.data.prefixes import repeat_rows
from harness.models.vision.rope import Rotation

Shapes = tuple[tuple[int, int], ...]  # per size of crop: how many crops, and the tokens of each


class KeptRows(NamedTuple):
    """Stochastic depth in one block: the tokens that run its two residual branches, attention and the MLP."""

    shapes: Shapes  # of the crops that attend
    attending: Tensor  # their rows in the block's input
    picked: Tensor | None  # in the last block: which of those are wanted
    rows: tuple[Tensor, Tensor]  # per branch: the rows of the block's output that it is added to
    scales: tuple[float, float]


def kept_rows(kept: NDArray[np.bool_], scale: float, shapes: Shapes, wanted: NDArray[np.int64]) -> list[KeptRows]:
    """For each block, given `kept`, [blocks, 2, crops]. Found on the host, so that selecting them needs no sync."""
    counts, lengths = zip(*shapes, strict=True)
    size_of = np.repeat(np.arange(len(shapes)), counts)  # of each crop
    crop_of = np.repeat(np.arange(len(size_of)), np.repeat(lengths, counts))  # of each token
    blocks = []
    for number, branches in enumerate(kept.copy(), start=1):
        runs = branches.any(axis=1)
        branches[~runs, 0] = True  # one crop runs at scale 0, so that the branch's weights get a gradient
        attends = branches[0, crop_of]
        attending = torch.from_numpy(np.flatnonzero(attends))
        outputs, picked, first = crop_of, None, attending
        if number == len(kept):
            outputs, found = crop_of[wanted], np.flatnonzero(attends[wanted])
            picked, first = torch.from_numpy(attends.cumsum()[wanted[found]] - 1), torch.from_numpy(found)
        second = torch.from_numpy(np.flatnonzero(branches[1, outputs]))
        remaining = np.bincount(size_of[branches[0]], minlength=len(shapes)).tolist()
        own_shapes = tuple(shape for shape in zip(remaining, lengths, strict=True) if shape[0])
        scales = scale * bool(runs[0]), scale * bool(runs[1])
        blocks.append(KeptRows(own_shapes, attending, picked, (first, second), scales))
    return blocks


class Block(nn.Module):
    """Its weights may be bfloat16, with or without autocast. The residual stream and the norms stay float32."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.norm1, self.attention, self.layer_scale1 = layer.norm1, layer.attention, layer.layer_scale1
        self.norm2, self.mlp, self.layer_scale2 = layer.norm2, layer.mlp, layer.layer_scale2
        self.checkpointed = False
        self.run: Callable[..., Tensor] = Block._run  # unbound, so that a copy of the block runs its own weights

    def forward(
        self,
        tokens: Tensor,
        shapes: Shapes,
        rotation: Rotation | None,
        kept: KeptRows | None = None,
        wanted: Tensor | None = None,
    ) -> Tensor:
        """`tokens` is [tokens, width]."""
        if self.checkpointed and torch.is_grad_enabled():
            return checkpoint(self.run, self, tokens, shapes, rotation, kept, wanted, use_reentrant=False)
        return self.run(self, tokens, shapes, rotation, kept, wanted)

    def _run(
        self, tokens: Tensor, shapes: Shapes, rotation: Rotation | None, kept: KeptRows | None, wanted: Tensor | None
    ) -> Tensor:
        if kept is not None:
            return self._run_kept(tokens, rotation and rotation.of(kept.attending), kept, wanted)
        mixed = self._attend(_normed(self.norm1, tokens), shapes, rotation)
        if wanted is not None:
            tokens, mixed = tokens.index_select(0, wanted), repeat_rows(mixed, wanted)
        tokens = torch.addcmul(tokens, self.attention.o_proj(mixed), self.layer_scale1.lambda1)
        return torch.addcmul(tokens, self.mlp(_normed(self.norm2, tokens)), self.layer_scale2.lambda1)

    def _run_kept(self, tokens: Tensor, rotation: Rotation | None, kept: KeptRows, wanted: Tensor | None) -> Tensor:
        mixed = self._attend(_normed(self.norm1, tokens.index_select(0, kept.attending)), kept.shapes, rotation)
        if wanted is not None and kept.picked is not None:
            tokens, mixed = tokens.index_select(0, wanted), repeat_rows(mixed, kept.picked)
        first, second = (layer.lambda1.to(tokens.dtype) for layer in (self.layer_scale1, self.layer_scale2))
        tokens = tokens.index_add(0, kept.rows[0], self.attention.o_proj(mixed) * (first * kept.scales[0]))
        update = self.mlp(_normed(self.norm2, tokens.index_select(0, kept.rows[1])))
        return tokens.index_add(0, kept.rows[1], update * (second * kept.scales[1]))

    def _attend(self, tokens: Tensor, shapes: Shapes, rotation: Rotation | None) -> Tensor:
        attention, sizes = self.attention, [crops * length for crops, length in shapes]
        projected = [linear(tokens) for linear in (attention.q_proj, attention.k_proj, attention.v_proj)]
        if rotation:
            projected[:2] = map(rotation.apply, projected[:2])
        mixed = []
        for shape, *parts in zip(shapes, *(_parts(each, sizes) for each in projected), strict=True):
            query, key, value = (part.view(*shape, -1, attention.head_dim).transpose(1, 2) for part in parts)
            output = functional.scaled_dot_product_attention(query, key, value)
            mixed.append(output.transpose(1, 2).flatten(2).flatten(0, 1))
        return joined(mixed)


def _normed(norm: nn.LayerNorm, tokens: Tensor) -> Tensor:
    """Computed in the dtype of `tokens`, and returned in that of the weights."""
    weight, bias = norm.weight.to(tokens.dtype), norm.bias.to(tokens.dtype)
    return functional.layer_norm(tokens, norm.normalized_shape, weight, bias, norm.eps).to(norm.weight.dtype)


def _parts(tokens: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    return tokens.split(sizes) if len(sizes) > 1 else [tokens]  # the backward of a split copies


def joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]

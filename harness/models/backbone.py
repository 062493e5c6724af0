"""transformers' `Dinov2Model`, with the same weights and names, and a forward pass for multi-crop training.

Crops of all sizes go through each block together, stochastic depth is an input, and the last block computes only the
tokens that are needed. Dropout is always off: it would use a per-rank random stream.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

Shapes = tuple[tuple[int, int], ...]  # per size of crop: how many crops, and the tokens of each


class Block(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.norm1, self.attention, self.layer_scale1 = layer.norm1, layer.attention, layer.layer_scale1
        self.norm2, self.mlp, self.layer_scale2 = layer.norm2, layer.mlp, layer.layer_scale2
        self.checkpointed = False
        self.run: Callable[..., Tensor] = Block._run  # unbound, so that a copy of the block runs its own weights

    def forward(
        self, tokens: Tensor, shapes: Shapes, kept: Tensor | None = None, wanted: Tensor | None = None
    ) -> Tensor:
        """`tokens` is [tokens, width]. `kept`, [2, tokens, 1], scales the two residual branches."""
        if self.checkpointed and torch.is_grad_enabled():
            return checkpoint(self.run, self, tokens, shapes, kept, wanted, use_reentrant=False)
        return self.run(self, tokens, shapes, kept, wanted)

    def _run(self, tokens: Tensor, shapes: Shapes, kept: Tensor | None, wanted: Tensor | None) -> Tensor:
        mixed = self._attend(self.norm1(tokens), shapes)
        if wanted is not None:
            tokens, mixed = tokens.index_select(0, wanted), mixed.index_select(0, wanted)
            kept = None if kept is None else kept.index_select(1, wanted)
        first, second = self.layer_scale1.lambda1, self.layer_scale2.lambda1
        if kept is not None:
            first, second = first * kept[0], second * kept[1]
        tokens = torch.addcmul(tokens, self.attention.o_proj(mixed), first)
        return torch.addcmul(tokens, self.mlp(self.norm2(tokens)), second)

    def _attend(self, tokens: Tensor, shapes: Shapes) -> Tensor:
        attention, sizes = self.attention, [crops * length for crops, length in shapes]
        projected = [_parts(linear(tokens), sizes) for linear in (attention.q_proj, attention.k_proj, attention.v_proj)]
        mixed = []
        for shape, *parts in zip(shapes, *projected, strict=True):
            query, key, value = (part.view(*shape, -1, attention.head_dim).transpose(1, 2) for part in parts)
            output = functional.scaled_dot_product_attention(query, key, value)
            mixed.append(output.transpose(1, 2).flatten(2).flatten(0, 1))
        return _joined(mixed)


class Backbone(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.config = model.config
        self.embeddings, self.layernorm = model.embeddings, model.layernorm
        self.blocks = [Block(layer) for layer in model.encoder.layer]
        self.encoder = nn.ModuleDict({"layer": nn.ModuleList(self.blocks)})

    def forward(
        self, crops: Sequence[Tensor], wanted: Tensor, masks: Tensor | None = None, kept: Tensor | None = None
    ) -> Tensor:
        """The final states of the tokens `wanted`, which index the concatenated crops, CLS first in each.

        `crops` holds one stack per size. `masks`, [crops, patches], is for the first stack. `kept`, [blocks, 2, crops],
        scales each residual branch.
        """
        embedded = [self._embed(stack, None if index else masks) for index, stack in enumerate(crops)]
        shapes = tuple((len(stack), stack.shape[1]) for stack in embedded)
        tokens = _joined([stack.flatten(0, 1) for stack in embedded])
        if kept is not None:
            stacks = zip(kept.split([count for count, _ in shapes], dim=2), shapes, strict=True)
            kept = torch.cat([part.repeat_interleave(length, dim=2) for part, (_, length) in stacks], dim=2)[..., None]
        for index, block in enumerate(self.blocks):
            last = block is self.blocks[-1]
            tokens = block(tokens, shapes, None if kept is None else kept[index], wanted if last else None)
        return self.layernorm(tokens)

    def last_blocks(self, crops: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """After the final norm: CLS of the last `count` blocks, [crops, count, width], and the last one's patches."""
        embedded = self._embed(crops, None)
        tokens, length, cls = embedded.flatten(0, 1), embedded.shape[1], []
        for block in self.blocks:
            tokens = block(tokens, ((len(crops), length),))
            cls.append(tokens[::length].clone())
        return self.layernorm(torch.stack(cls[-count:], dim=1)), self.layernorm(tokens).view(embedded.shape)[:, 1:]

    def _embed(self, crops: Tensor, masks: Tensor | None) -> Tensor:
        """The patch embedding as a matmul, whose backward on a CPU is several times faster than a convolution's."""
        embeddings, size = self.embeddings, self.config.patch_size
        projection, (height, width) = embeddings.patch_embeddings.projection, crops.shape[2:]
        patches = crops.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)
        tokens = functional.linear(patches, projection.weight.flatten(1), projection.bias)
        if masks is not None:
            tokens = torch.where(masks[..., None], embeddings.mask_token, tokens)
        tokens = torch.cat([embeddings.cls_token.expand(len(crops), -1, -1), tokens], dim=1)
        return tokens + embeddings.interpolate_pos_encoding(tokens, height, width)

    def forward_flops(self, crops: int, tokens_each: int) -> float:
        width, depth = self.config.hidden_size, self.config.num_hidden_layers
        per_token = 2 * (4 + 2 * self.config.mlp_ratio) * width**2 + 4 * tokens_each * width
        return crops * tokens_each * depth * per_token


def _parts(tokens: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    return tokens.split(sizes) if len(sizes) > 1 else [tokens]  # the backward of a split copies


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]

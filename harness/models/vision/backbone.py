"""A forward pass for multi-crop training, on the weights of a transformers model and under their names.

Crops of all sizes go through each block together, whatever is random is an input, and the last block computes only the
tokens that are needed. Dropout is always off: it would use a per-rank random stream.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from harness.models.vision.blocks import Block, KeptRows, joined
from harness.models.vision.rope import Rotation


def has_rope(config: Any) -> bool:
    return config.model_type == "dinov3_vit"


class Backbone(nn.Module):
    """A crop's tokens are CLS, any registers, then the patches."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.config, self.embeddings = model.config, model.embeddings
        self.width: int = self.config.hidden_size
        self.prefix: int = 1 + getattr(self.config, "num_register_tokens", 0)  # the tokens before the patches
        layers, self._norm_name = ("model", "norm") if has_rope(self.config) else ("encoder", "layernorm")
        self.add_module(self._norm_name, getattr(model, self._norm_name))
        self.blocks = [Block(layer) for layer in getattr(model, layers).layer]
        self.add_module(layers, nn.ModuleDict({"layer": nn.ModuleList(self.blocks)}))
        if has_rope(self.config) and self.prefix == 1:  # it has no elements, but would be waited for as a parameter
            self.embeddings.register_tokens = None

    def length(self, side: int) -> int:
        """The tokens of a crop."""
        return self.prefix + (side // self.config.patch_size) ** 2

    def forward(
        self,
        crops: Sequence[Tensor],
        wanted: Tensor,
        masks: Tensor | None = None,
        kept: Sequence[KeptRows] | None = None,
        warps: Tensor | None = None,
    ) -> Tensor:
        """The final states of the tokens `wanted`, which index the concatenated crops.

        `crops` holds one stack per size. `masks`, [crops, patches], is for the first stack. `kept` is from `kept_rows`,
        and `warps` from `warps_of`.
        """
        embedded = [self._embed(stack, None if index else masks) for index, stack in enumerate(crops)]
        shapes = tuple((len(stack), stack.shape[1]) for stack in embedded)
        tokens, rotation = joined([stack.flatten(0, 1) for stack in embedded]), self._rotation(crops, warps)
        for index, block in enumerate(self.blocks):
            last = block is self.blocks[-1]
            tokens = block(tokens, shapes, rotation, None if kept is None else kept[index], wanted if last else None)
        return self._final_norm(tokens)

    def last_blocks(self, crops: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """After the final norm: CLS of the last `count` blocks, [crops, count, width], and the last one's patches."""
        embedded, rotation = self._embed(crops, None), self._rotation([crops], None)
        tokens, length, cls = embedded.flatten(0, 1), embedded.shape[1], []
        for block in self.blocks:
            tokens = block(tokens, ((len(crops), length),), rotation)
            cls.append(tokens[::length].clone())
        patches = self._final_norm(tokens).view(embedded.shape)[:, self.prefix :]
        return self._final_norm(torch.stack(cls[-count:], dim=1)), patches

    def _final_norm(self, tokens: Tensor) -> Tensor:
        return getattr(self, self._norm_name)(tokens)

    def _rotation(self, crops: Sequence[Tensor], warps: Tensor | None) -> Rotation | None:
        return Rotation.of_crops(self.config, crops, self.prefix, warps) if has_rope(self.config) else None

    def _embed(self, crops: Tensor, masks: Tensor | None) -> Tensor:
        """The patch embedding as a matmul, whose backward on a CPU is several times faster than a convolution's."""
        embeddings, size, rope = self.embeddings, self.config.patch_size, has_rope(self.config)
        projection = embeddings.patch_embeddings if rope else embeddings.patch_embeddings.projection
        patches = crops.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)
        tokens = functional.linear(patches, projection.weight.flatten(1), projection.bias)
        if masks is not None:
            tokens = torch.where(masks[..., None], embeddings.mask_token, tokens)
        tokens = torch.cat([embeddings.cls_token.expand(len(crops), -1, -1), tokens], dim=1)
        if not rope:
            tokens = tokens + embeddings.interpolate_pos_encoding(tokens, *crops.shape[2:])
        if self.prefix == 1:
            return tokens
        return torch.cat([tokens[:, :1], embeddings.register_tokens.expand(len(crops), -1, -1), tokens[:, 1:]], dim=1)

    def forward_flops(self, crops: int, side: int) -> float:
        weights = sum(weight.numel() for weight in self.blocks[0].parameters() if weight.ndim == 2)
        length = self.length(side)
        return crops * length * len(self.blocks) * (2 * weights + 4 * length * self.width)

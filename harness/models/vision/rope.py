"""DINOv3's rotary positions. Their random changes in training are an input, so that each crop can have its own."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

WARP_UNIFORMS = 5


class Rotation(NamedTuple):
    """Both are [tokens, 1, head size], in float32. CLS and the registers turn by an angle of 0."""

    cos: Tensor
    signed_sin: Tensor  # negated in its first half

    @classmethod
    def of_crops(cls, config: Any, stacks: Sequence[Tensor], prefix: int, warps: Tensor | None = None) -> "Rotation":
        """For the concatenated tokens of `stacks`. `warps` is from `warps_of`, with a row for each crop."""
        device, head = stacks[0].device, config.hidden_size // config.num_attention_heads
        frequencies = 2 * math.pi / config.rope_theta ** (torch.arange(head // 4, device=device) * (4 / head))
        angles, first = [], 0
        for stack in stacks:
            grid = stack.shape[-1] // config.patch_size
            line = (2 * torch.arange(grid, device=device) + 1) / grid - 1
            centres = torch.stack(torch.meshgrid(line, line, indexing="ij"), dim=2).view(1, -1, 2)
            if warps is not None:
                shift, scale = warps[first : first + len(stack), :, None].unbind(1)
                centres, first = (centres + shift) * scale, first + len(stack)
            own = functional.pad((centres[..., None] * frequencies).flatten(2), (0, 0, prefix, 0))
            angles.append(own.expand(len(stack), -1, -1).flatten(0, 1))
        half = torch.cat(angles)[:, None]
        cos, sin = half.cos(), half.sin()
        return cls(torch.cat([cos, cos], dim=2), torch.cat([-sin, sin], dim=2))

    def of(self, rows: Tensor) -> "Rotation":
        return Rotation(self.cos.index_select(0, rows), self.signed_sin.index_select(0, rows))

    def apply(self, states: Tensor) -> Tensor:
        """`states` is [tokens, width]."""
        heads = states.unflatten(1, (-1, size := self.cos.shape[2]))
        return torch.addcmul(heads * self.cos, heads.roll(size // 2, 2), self.signed_sin).flatten(1).to(states.dtype)


def warps_of(uniforms: NDArray[np.float64], shift: float, jitter: float, rescale: float) -> Tensor:
    """[crops, WARP_UNIFORMS] -> [crops, 2, 2]: what is added to each axis's coordinates, and then their factors."""
    signed = 2 * uniforms - 1
    factors = jitter ** signed[:, 2:4] * rescale ** signed[:, 4:]
    return torch.from_numpy(np.stack([shift * signed[:, :2], factors], axis=1).astype(np.float32))

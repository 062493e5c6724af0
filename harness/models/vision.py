"""Loads, creates and saves transformers' `Dinov2Model`, and gives it a forward pass for multi-crop training.

Crops of all sizes go through each block together, stochastic depth is an input, and the last block computes only the
tokens that are needed. Dropout is always off: it would use a per-rank random stream.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from harness.data.images.augment import FILTERS
from harness.data.images.crop_config import CropGeometry, ModelInput
from harness.data.prefixes import repeat_rows
from harness.errors import UserError
from harness.models.config import NEW_VIT, TINY, VitConfig, VitSizes
from harness.models.saving import save_by_layer
from harness.models.source import ModelSource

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
        self, tokens: Tensor, shapes: Shapes, kept: KeptRows | None = None, wanted: Tensor | None = None
    ) -> Tensor:
        """`tokens` is [tokens, width]."""
        if self.checkpointed and torch.is_grad_enabled():
            return checkpoint(self.run, self, tokens, shapes, kept, wanted, use_reentrant=False)
        return self.run(self, tokens, shapes, kept, wanted)

    def _run(self, tokens: Tensor, shapes: Shapes, kept: KeptRows | None, wanted: Tensor | None) -> Tensor:
        if kept is not None:
            return self._run_kept(tokens, kept, wanted)
        mixed = self._attend(_normed(self.norm1, tokens), shapes)
        if wanted is not None:
            tokens, mixed = tokens.index_select(0, wanted), repeat_rows(mixed, wanted)
        tokens = torch.addcmul(tokens, self.attention.o_proj(mixed), self.layer_scale1.lambda1)
        return torch.addcmul(tokens, self.mlp(_normed(self.norm2, tokens)), self.layer_scale2.lambda1)

    def _run_kept(self, tokens: Tensor, kept: KeptRows, wanted: Tensor | None) -> Tensor:
        mixed = self._attend(_normed(self.norm1, tokens.index_select(0, kept.attending)), kept.shapes)
        if wanted is not None and kept.picked is not None:
            tokens, mixed = tokens.index_select(0, wanted), repeat_rows(mixed, kept.picked)
        first, second = (layer.lambda1.to(tokens.dtype) for layer in (self.layer_scale1, self.layer_scale2))
        tokens = tokens.index_add(0, kept.rows[0], self.attention.o_proj(mixed) * (first * kept.scales[0]))
        update = self.mlp(_normed(self.norm2, tokens.index_select(0, kept.rows[1])))
        return tokens.index_add(0, kept.rows[1], update * (second * kept.scales[1]))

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
        self,
        crops: Sequence[Tensor],
        wanted: Tensor,
        masks: Tensor | None = None,
        kept: Sequence[KeptRows] | None = None,
    ) -> Tensor:
        """The final states of the tokens `wanted`, which index the concatenated crops, CLS first in each.

        `crops` holds one stack per size. `masks`, [crops, patches], is for the first stack. `kept` is from `kept_rows`.
        """
        embedded = [self._embed(stack, None if index else masks) for index, stack in enumerate(crops)]
        shapes = tuple((len(stack), stack.shape[1]) for stack in embedded)
        tokens = _joined([stack.flatten(0, 1) for stack in embedded])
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


def _normed(norm: nn.LayerNorm, tokens: Tensor) -> Tensor:
    """Computed in the dtype of `tokens`, and returned in that of the weights."""
    weight, bias = norm.weight.to(tokens.dtype), norm.bias.to(tokens.dtype)
    return functional.layer_norm(tokens, norm.normalized_shape, weight, bias, norm.eps).to(norm.weight.dtype)


def _parts(tokens: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    return tokens.split(sizes) if len(sizes) > 1 else [tokens]  # the backward of a split copies


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]


_PROCESSOR = "preprocessor_config.json"
_TINY = VitSizes(
    width=32, depth=2, heads=2, mlp_ratio=2, swiglu=False, patch_size=8, image_size=32, channels=3, layer_scale=1.0
)


def vit_config(source: ModelSource) -> Any:
    from transformers import AutoConfig, Dinov2Config

    if source.name == NEW_VIT and not isinstance(source.settings, VitConfig):
        raise UserError(f"model.name={NEW_VIT} needs sizes. Choose them with model=vit_mini, vit_small or vit_large.")
    if source.settings.is_builtin:
        sizes = source.settings.vit if source.name != TINY and isinstance(source.settings, VitConfig) else _TINY
        return Dinov2Config(
            hidden_size=sizes.width,
            num_hidden_layers=sizes.depth,
            num_attention_heads=sizes.heads,
            mlp_ratio=sizes.mlp_ratio,
            use_swiglu_ffn=sizes.swiglu,
            patch_size=sizes.patch_size,
            image_size=sizes.image_size,
            num_channels=sizes.channels,
            layerscale_value=sizes.layer_scale,
            initializer_range=0.1 if sizes is _TINY else 0.02,  # so that an untrained tiny model tells images apart
        )
    config = source.from_pretrained(AutoConfig)
    square = all(isinstance(getattr(config, key, None), int) for key in ("patch_size", "image_size"))
    if config.model_type != "dinov2" or not (square and config.use_mask_token and config.num_channels in (1, 3)):
        raise UserError(
            f"model.name={source.name} is a {config.model_type} model that this loss cannot train: it needs a "
            "Dinov2Model with a mask token, square patches and 1 or 3 channels. Try model=dinov2_small."
        )
    return config


def model_input(source: ModelSource) -> ModelInput:
    config, processor = vit_config(source), source.optional_json(_PROCESSOR)
    mean, std = (processor.get(key) for key in ("image_mean", "image_std"))
    mean, std = ([value] if isinstance(value, int | float) else value for value in (mean, std))
    return ModelInput(config.patch_size, config.image_size, config.num_channels, mean, std)


def load_vit(source: ModelSource) -> Any:
    """A new model draws its weights from torch's global generator."""
    from transformers import Dinov2Model

    config = vit_config(source)
    return Dinov2Model(config) if source.settings.is_builtin else source.weights(Dinov2Model, torch.float32, "DINOv2")


def save_vit(
    source: ModelSource,
    config: Any,
    weights: Mapping[str, Tensor],
    geometry: CropGeometry,
    interpolation: str,
    folder: Path,
) -> None:
    from transformers import Dinov2Model

    with torch.device("meta"):
        model = Dinov2Model(config)
    save_by_layer(source, model, weights, folder, source.stored_dtype)
    processor = {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": geometry.channels == 3,
        "do_resize": True,
        "size": {"shortest_edge": geometry.eval_short_side},
        "resample": int(FILTERS[interpolation]),
        "do_center_crop": True,
        "crop_size": {"height": geometry.global_side, "width": geometry.global_side},
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": geometry.mean,
        "image_std": geometry.std,
    }
    (folder / _PROCESSOR).write_text(json.dumps(processor, indent=2) + "\n", encoding="utf-8")

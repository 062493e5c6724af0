"""Loads or creates a DINOv2 vision transformer, and saves one in transformers' format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.data.images.augment import FILTERS
from harness.data.images.crop_config import CropGeometry, ModelInput
from harness.errors import UserError
from harness.models.config import NEW_VIT, TINY, VitConfig, VitSizes
from harness.models.source import ModelSource, save_pretrained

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
    config: Any, weights: Mapping[str, Tensor], geometry: CropGeometry, interpolation: str, folder: Path
) -> None:
    from transformers import Dinov2Model

    with torch.device("meta"):
        model = Dinov2Model(config)
    model.load_state_dict(weights, assign=True)
    save_pretrained(model, folder)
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

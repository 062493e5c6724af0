"""Creates, loads and saves transformers' DINOv2, DINOv2 with registers, and DINOv3."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.data.images.augment import FILTERS
from harness.data.images.crop_config import CropGeometry, ModelInput
from harness.distributed.device import is_simulated
from harness.distributed.tensors import LazyWeights
from harness.errors import UserError
from harness.models.config import NEW_VIT, TINY, VitConfig, VitSizes
from harness.models.saving import save_by_layer
from harness.models.source import ModelSource

_FAMILIES = ("dinov2", "dinov2_with_registers", "dinov3_vit")
_PROCESSOR = "preprocessor_config.json"
_TINY = VitSizes(
    width=32, depth=2, heads=2, mlp_ratio=2, swiglu=False, patch_size=8, image_size=32, channels=3, layer_scale=1.0
)


def vit_config(source: ModelSource) -> Any:
    from transformers import AutoConfig

    if source.name == NEW_VIT and not isinstance(source.settings, VitConfig):
        raise UserError(f"{source.setting} needs sizes. Choose them with model=vit_mini, vit_small or vit_large.")
    if source.settings.is_builtin:
        return _new_config(
            source.settings.vit if source.name != TINY and isinstance(source.settings, VitConfig) else _TINY
        )
    config = source.from_pretrained(AutoConfig)
    square = all(isinstance(getattr(config, key, None), int) for key in ("patch_size", "image_size"))
    has_mask_token = getattr(config, "use_mask_token", True)
    if config.model_type not in _FAMILIES or not (square and has_mask_token and config.num_channels in (1, 3)):
        raise UserError(
            f"{source.setting} is a {config.model_type} model that this loss cannot use: it needs one of "
            f"{', '.join(_FAMILIES)}, with a mask token, square patches and 1 or 3 channels. Try facebook/dinov2-small."
        )
    return config


def _new_config(sizes: VitSizes) -> Any:
    from transformers import Dinov2Config, Dinov2WithRegistersConfig, DINOv3ViTConfig

    shared: dict[str, Any] = {
        "hidden_size": sizes.width,
        "num_hidden_layers": sizes.depth,
        "num_attention_heads": sizes.heads,
        "patch_size": sizes.patch_size,
        "image_size": sizes.image_size,
        "num_channels": sizes.channels,
        "layerscale_value": sizes.layer_scale,
        "initializer_range": 0.1 if sizes is _TINY else 0.02,  # so that an untrained tiny model tells images apart
    }
    if sizes.rope:
        inner = sizes.width * sizes.mlp_ratio
        return DINOv3ViTConfig(
            **shared,
            num_register_tokens=sizes.registers,
            intermediate_size=(inner * 2 // 3 + 7) // 8 * 8 if sizes.swiglu else inner,  # as DINOv2 sizes its SwiGLU
            use_gated_mlp=sizes.swiglu,
            hidden_act="silu" if sizes.swiglu else "gelu",
        )
    shared |= {"mlp_ratio": sizes.mlp_ratio, "use_swiglu_ffn": sizes.swiglu}
    if sizes.registers:
        return Dinov2WithRegistersConfig(**shared, num_register_tokens=sizes.registers)
    return Dinov2Config(**shared)


def model_input(source: ModelSource) -> ModelInput:
    config, processor = vit_config(source), source.optional_json(_PROCESSOR)
    mean, std = (processor.get(key) for key in ("image_mean", "image_std"))
    mean, std = ([value] if isinstance(value, int | float) else value for value in (mean, std))
    return ModelInput(config.patch_size, config.image_size, config.num_channels, mean, std)


def _model_class(config: Any) -> Any:
    from transformers import MODEL_MAPPING

    return MODEL_MAPPING[type(config)]


def meta_vit(config: Any) -> Any:
    with torch.device("meta"):
        return _model_class(config)(config)


def load_vit(source: ModelSource) -> Any:
    """A new model draws its weights from torch's global generator. A simulation reads no weights."""
    config = vit_config(source)
    if source.settings.is_builtin or is_simulated():
        return _model_class(config)(config)
    return source.weights(_model_class(config), torch.float32, "DINOv2 or DINOv3")


def save_vit(
    source: ModelSource,
    config: Any,
    weights: Mapping[str, Tensor],
    geometry: CropGeometry,
    interpolation: str,
    folder: Path,
) -> None:
    """The image processor repeats the evaluation's crop. DINOv3's own cannot run without torchvision."""
    model = meta_vit(config)
    empty = {name: torch.empty(each.shape) for name, each in model.state_dict().items() if not each.numel()}
    complete = LazyWeights([*weights, *empty], lambda name: empty[name] if name in empty else weights[name])
    save_by_layer(source, model, complete, folder, source.stored_dtype)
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

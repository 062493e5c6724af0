"""Where the parts of a transformers model are, found from its modules and its config."""

import re
from collections import Counter
from typing import Any

from torch import nn

_PACKABLE_LAYERS = {"full_attention", "sliding_attention"}
_SPARSE_ATTENTION_KEYS = ("index_topk", "indexer_budget", "keep_window_size")
_OTHER_MODALITY = re.compile("vision|audio|vq")  # how the keys of their configs begin


def text_config(config: Any) -> Any:
    """That of the language model, which a model of images or sound holds inside its own."""
    return getattr(config, "text_config", None) or config


def first_layer(config: Any) -> Any:
    """The config of the first layer. In a few families, sizes differ between layers."""
    return config.per_layer_config[0] if config.is_heterogeneous else config


def attention_heads(config: Any) -> int:
    """0 for a recurrent model."""
    return getattr(first_layer(config), "num_attention_heads", None) or 0


def key_heads(config: Any) -> int:
    return getattr(first_layer(config), "num_key_value_heads", None) or attention_heads(config)


def head_size(config: Any) -> int:
    return getattr(first_layer(config), "head_dim", None) or config.hidden_size // max(attention_heads(config), 1)


def max_positions(config: Any) -> int | None:
    """The longest text that a model takes. None if it declares no limit, as recurrent models do."""
    limit = getattr(config, "max_position_embeddings", None)
    return limit if limit and limit > 0 else None


def layer_kinds(config: Any) -> list[str]:
    """Empty if the config does not say."""
    return list(getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or [])


def packing_problem(config: Any) -> str | None:
    """Why documents cannot share a row, as far as the config tells. A probe of the loaded model finds the rest."""
    if not attention_heads(config):
        return "its layers are recurrent, so one document would leak into the next"
    if others := set(layer_kinds(config)) - _PACKABLE_LAYERS:
        return f"one document would leak into the next in its {min(others)} layers"
    return None


def padding_problem(config: Any, longest: int) -> str | None:
    """Why a document of this length would get other results beside a longer one."""
    rope = getattr(first_layer(config), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and longest > (limit := rope["original_max_position_embeddings"]):
        return f"it changes its rotary frequencies for a whole batch that is longer than {limit} tokens"
    for key in _SPARSE_ATTENTION_KEYS:
        if longest > (limit := getattr(first_layer(config), key, None) or longest):
            return f"it attends to its {limit} best keys, and breaks ties by the width of the batch"
    return None


def text_decoder(model: Any) -> Any:
    """The transformers model that holds the decoder layers."""
    config = text_config(model.config)
    inner = (part for part in model.modules() if part is not model and getattr(part, "config", None) is config)
    return next((part for part in inner if hasattr(part, "base_model") and part.base_model is part), model)


def decoder_layers(model: Any) -> list[nn.Module]:
    lists = [part for part in text_decoder(model).modules() if isinstance(part, nn.ModuleList)]
    return list(max(lists, key=count_parameters, default=[]))


def separable_layers(model: Any) -> list[nn.Module]:
    """Those that FSDP can gather one at a time: not the ones that share a weight with another part."""
    layers = decoder_layers(model)
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    inside = [Counter(weight for _, weight in layer.named_parameters(remove_duplicate=False)) for layer in layers]
    return [layer for layer, own in zip(layers, inside, strict=True) if all(uses[each] == own[each] for each in own)]


def keep_only_text(model: Any) -> None:
    """Takes image and audio encoders out of the module tree and frees them. What joins them to the text is frozen."""
    config = model.config
    others = tuple(type(getattr(config, key)) for key in config.sub_configs if _OTHER_MODALITY.match(key))
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if hasattr(child, "base_model") and isinstance(child.config, others):
                vars(parent)[name] = parent._modules.pop(name)  # the model may still read its config
                for part in child.modules():
                    part._parameters.clear()
    if text_config(config) is not config:
        text = {*text_decoder(model).parameters(), *model.get_output_embeddings().parameters()}
        for weight in set(model.parameters()) - text:
            weight.requires_grad_(False)


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())

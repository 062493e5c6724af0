"""A draft on disk, in the layout that SpecForge and SGLang read."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from harness.losses.draft.architecture import Architecture, MarkovHeadSpec
from harness.losses.draft.model import DraftModel

FORMAT_VERSION = 1

_BACKBONE_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "rms_norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
    "max_positions": "max_position_embeddings",
    "num_target_layers": "num_target_layers",
    "block_size": "block_size",
}


def save_draft(
    folder: Path, architecture: Architecture, weights: Mapping[str, Tensor], num_anchors: int, target: str
) -> None:
    config = {**_config(architecture), "num_anchors": num_anchors}
    config["lockstep"] = {"version": FORMAT_VERSION, "target": target}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    save_file(dict(weights), folder / "model.safetensors", metadata={"format": "pt"})


def load_draft(folder: Path) -> DraftModel:
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    method = config["dflash_config"]
    draft = DraftModel(
        Architecture(
            **{field: config[key] for field, key in _BACKBONE_KEYS.items()},
            target_layer_ids=tuple(method["target_layer_ids"]),
            mask_token_id=method["mask_token_id"],
            shift=1,
            head=MarkovHeadSpec(
                method["markov_head_type"], method["markov_rank"], method["confidence_head_with_markov"]
            ),
        )
    )
    draft.load_state_dict(load_file(folder / "model.safetensors"))
    return draft


def _config(shape: Architecture) -> dict[str, Any]:
    method = {
        "target_layer_ids": list(shape.target_layer_ids),
        "mask_token_id": shape.mask_token_id,
        "markov_rank": shape.head.rank,
        "markov_head_type": shape.head.kind,
        "enable_confidence_head": True,
        "confidence_head_with_markov": shape.head.feeds_confidence,
    }
    attention_mode = "mha" if shape.num_heads == shape.num_kv_heads else "gqa"
    return {
        "architectures": ["Qwen3DSparkModel"],  # vLLM gives the name DSparkDraftModel to another model
        "model_type": "qwen3",
        **{key: getattr(shape, field) for field, key in _BACKBONE_KEYS.items()},
        # A reader that misses the base under its own name silently uses a default, so it stands twice.
        "rope_parameters": {"rope_theta": shape.rope_theta, "rope_type": "default"},
        "hidden_act": "silu",
        "layer_types": ["full_attention"] * shape.num_layers,
        "attention_bias": False,
        "tie_word_embeddings": False,
        "dtype": "float32",
        "dflash_config": {**method, "projector_type": "dspark", "attention_mode": attention_mode},
        **method,  # where DeepSpec and vLLM look
        "sample_from_anchor": True,
    }

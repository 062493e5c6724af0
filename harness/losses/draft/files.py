"""A draft on disk, in the layout that SpecForge and SGLang read."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from harness.losses.draft.architecture import Architecture, GruHeadSpec, HeadSpec, MarkovHeadSpec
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
    head, shift = _read_head(method)
    draft = DraftModel(
        Architecture(
            **{field: config[key] for field, key in _BACKBONE_KEYS.items()},
            target_layer_ids=tuple(method["target_layer_ids"]),
            mask_token_id=method["mask_token_id"],
            shift=shift,
            head=head,
            draft_vocab_size=config.get("draft_vocab_size"),
        )
    )
    draft.load_state_dict(load_file(folder / "model.safetensors"))
    return draft


def _read_head(method: Mapping[str, Any]) -> tuple[HeadSpec, int]:
    if method.get("projector_type") == "dspark":
        keys = ("markov_head_type", "markov_rank", "confidence_head_with_markov")
        return MarkovHeadSpec(*(method[key] for key in keys)), 1
    if method.get("projector_type") == "domino":
        keys = ("gru_hidden_dim", "emb_dim", "pure_draft_prefix_len")
        return GruHeadSpec(*(method[key] for key in keys)), int(method["shift_label"])
    return None, 0


def _config(shape: Architecture) -> dict[str, Any]:
    method: dict[str, Any] = {"target_layer_ids": list(shape.target_layer_ids), "mask_token_id": shape.mask_token_id}
    config = {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        **{key: getattr(shape, field) for field, key in _BACKBONE_KEYS.items()},
        # A reader that misses the base under its own name silently uses a default, so it stands twice.
        "rope_parameters": {"rope_theta": shape.rope_theta, "rope_type": "default"},
        "hidden_act": "silu",
        "layer_types": ["full_attention"] * shape.num_layers,
        "attention_bias": False,
        "tie_word_embeddings": False,
        "dtype": "float32",
        "dflash_config": method,
    }
    if shape.draft_vocab_size is not None:
        config["draft_vocab_size"] = shape.draft_vocab_size
    if isinstance(shape.head, GruHeadSpec):
        method |= {
            "projector_type": "domino",
            "gru_hidden_dim": shape.head.state_size,
            "emb_dim": shape.head.rank,
            "pure_draft_prefix_len": shape.head.pure_prefix,
            "shift_label": bool(shape.shift),
        }
    if isinstance(shape.head, MarkovHeadSpec):
        method |= {
            "markov_rank": shape.head.rank,
            "markov_head_type": shape.head.kind,
            "enable_confidence_head": True,
            "confidence_head_with_markov": shape.head.feeds_confidence,
        }
        # DeepSpec and vLLM look at the top level, and vLLM gives the name DSparkDraftModel to another model.
        config |= {**method, "architectures": ["Qwen3DSparkModel"], "sample_from_anchor": True}
        method |= {
            "projector_type": "dspark",
            "attention_mode": "mha" if shape.num_heads == shape.num_kv_heads else "gqa",
        }
    return config

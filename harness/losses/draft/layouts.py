"""A draft's `config.json` in each export layout. The tensors have the same names in all of them."""

from collections.abc import Mapping
from typing import Any

from harness.losses.draft.architecture import Architecture, GruHeadSpec, HeadSpec, MarkovHeadSpec

Json = dict[str, Any]

LAYOUTS = ("sglang", "deepspec", "speculators")

_BACKBONE_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "rms_norm_eps": "rms_norm_eps",
    "max_positions": "max_position_embeddings",
}


def sglang_config(shape: Architecture, num_anchors: int, dtype: str) -> Json:
    method: Json = {"target_layer_ids": list(shape.target_layer_ids), "mask_token_id": shape.mask_token_id}
    config = {
        "architectures": ["DFlashDraftModel"],
        **_backbone(shape, dtype),
        "block_size": shape.block_size,
        "num_target_layers": shape.num_target_layers,
        "num_anchors": num_anchors,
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
        method |= _markov_keys(shape.head)
        # DeepSpec and vLLM look at the top level, and vLLM gives the name DSparkDraftModel to another model.
        config |= {**method, "architectures": ["Qwen3DSparkModel"], "sample_from_anchor": True}
        method |= {
            "projector_type": "dspark",
            "attention_mode": "mha" if shape.num_heads == shape.num_kv_heads else "gqa",
        }
    return config


def deepspec_config(shape: Architecture, num_anchors: int, dtype: str) -> Json:
    return {key: value for key, value in sglang_config(shape, num_anchors, dtype).items() if key != "dflash_config"}


def speculators_config(shape: Architecture, target: str, target_architectures: list[str], dtype: str) -> Json:
    markov = _markov_keys(shape.head) if isinstance(shape.head, MarkovHeadSpec) else {}
    algorithm = "dspark" if markov else "dflash"
    return {
        "architectures": ["DSparkDraftModel" if markov else "DFlashDraftModel"],
        "speculators_model_type": algorithm,
        "speculators_config": {
            "algorithm": algorithm,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": shape.proposals}],
            "verifier": {"name_or_path": target, "architectures": target_architectures},
        },
        "transformer_layer_config": _backbone(shape, dtype),
        "aux_hidden_state_layer_ids": [layer + 1 for layer in shape.target_layer_ids],  # 0 is the embedding
        "block_size": shape.block_size,
        "draft_vocab_size": shape.output_size,
        "mask_token_id": shape.mask_token_id,
        "sample_from_anchor": bool(shape.shift),
        "tie_word_embeddings": False,
        "dtype": dtype,
        **markov,
    }


def read_config(config: Mapping[str, Any]) -> Architecture:
    """Reads any layout. Raises KeyError for a missing key, and ValueError for an unsupported architecture."""
    backbone, keys = config.get("transformer_layer_config", config), {**config, **config.get("dflash_config", {})}
    rope = backbone.get("rope_parameters") or backbone.get("rope_scaling") or {}
    for setting, usual, found in (
        ("layer_types", {"full_attention"}, set(backbone.get("layer_types") or ["full_attention"])),
        ("hidden_act", "silu", backbone.get("hidden_act", "silu")),
        ("rope_type", "default", rope.get("rope_type", "default")),
    ):
        if found != usual:
            raise ValueError(f"its {setting} is {found}, and only {usual} is supported")
    aux_ids = keys.get("aux_hidden_state_layer_ids")
    head, shift = _read_head(keys)
    return Architecture(
        block_size=keys["block_size"],
        **{field: backbone[key] for field, key in _BACKBONE_KEYS.items()},
        rope_theta=float(rope.get("rope_theta") or backbone["rope_theta"]),
        num_target_layers=keys.get("num_target_layers", 0),  # speculators does not record it
        target_layer_ids=tuple([layer - 1 for layer in aux_ids] if aux_ids else keys["target_layer_ids"]),
        mask_token_id=keys["mask_token_id"],
        shift=shift,
        head=head,
        draft_vocab_size=None if (size := keys.get("draft_vocab_size")) == backbone["vocab_size"] else size,
    )


def _read_head(keys: Mapping[str, Any]) -> tuple[HeadSpec, int]:
    if keys.get("projector_type") == "domino":
        gru = GruHeadSpec(keys["gru_hidden_dim"], keys["emb_dim"], keys["pure_draft_prefix_len"])
        return gru, int(keys.get("shift_label", False))
    shift = int(keys.get("sample_from_anchor", "markov_rank" in keys))
    if shift != bool(keys.get("markov_rank")):
        raise ValueError("it is neither DFlash nor DSpark: it has the label alignment of one and the head of the other")
    if not shift:
        return None, 0
    return MarkovHeadSpec(keys["markov_head_type"], keys["markov_rank"], keys["confidence_head_with_markov"]), 1


def _backbone(shape: Architecture, dtype: str) -> Json:
    return {
        "model_type": "qwen3",
        **{key: getattr(shape, field) for field, key in _BACKBONE_KEYS.items()},
        # Readers differ in where they look for the RoPE base, and silently use a default, so it is written twice.
        "rope_theta": shape.rope_theta,
        "rope_scaling": None,
        "rope_parameters": {"rope_theta": shape.rope_theta, "rope_type": "default"},
        "hidden_act": "silu",
        "layer_types": ["full_attention"] * shape.num_layers,
        "attention_bias": False,
        "tie_word_embeddings": False,
        "dtype": dtype,
    }


def _markov_keys(head: MarkovHeadSpec) -> Json:
    return {
        "markov_rank": head.rank,
        "markov_head_type": head.kind,
        "enable_confidence_head": True,
        "confidence_head_with_markov": head.feeds_confidence,
    }

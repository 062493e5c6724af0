"""Writes a draft's `config.json` in each export layout. `layout_reader.py` reads them."""

from dataclasses import asdict
from typing import Any

from harness.losses.draft.architecture import (
    Architecture,
    CustomSpec,
    DFlash2Spec,
    Eagle3Spec,
    GruHeadSpec,
    MarkovHeadSpec,
)

Json = dict[str, Any]

LAYOUTS = ("sglang", "deepspec", "speculators", "llama.cpp")
EAGLE3_LAYER = {"sglang": "midlayer.", "speculators": "layers.0."}  # the only tensor names that differ by layout

BACKBONE_KEYS = {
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


def method_name(shape: Architecture) -> str:
    """As in `loss=NAME`, or the class of a user's own method."""
    if isinstance(shape.head, CustomSpec):
        return shape.head.name
    names = {MarkovHeadSpec: "dspark", GruHeadSpec: "domino", DFlash2Spec: "dflash2", Eagle3Spec: "eagle3"}
    return "dflash" if shape.head is None else names[type(shape.head)]


def sglang_config(shape: Architecture, num_anchors: int | None, dtype: str) -> Json:
    if isinstance(shape.head, Eagle3Spec):
        return _sglang_eagle3(shape, shape.head, dtype)
    method: Json = {"target_layer_ids": list(shape.target_layer_ids), "mask_token_id": shape.mask_token_id}
    config = {
        "architectures": ["DFlashDraftModel"],
        **_backbone(shape, dtype),
        "block_size": shape.block_size,
        "num_target_layers": shape.num_target_layers,
        "num_anchors": num_anchors or shape.max_positions,
        "dflash_config": method,
    }
    if shape.draft_vocab_size is not None:
        config["draft_vocab_size"] = shape.draft_vocab_size
    # Unless told otherwise, llama.cpp takes no layer as causal, and the other readers take the sliding ones.
    if shape.causal_layers != shape.sliding_layers or len(shape.causal_layers) == shape.num_layers:
        config["is_causal"] = method["causal"] = bool(shape.causal_layers)
    match shape.head:
        case GruHeadSpec(state_size, rank, pure_prefix):
            method |= {"projector_type": "domino", "gru_hidden_dim": state_size, "emb_dim": rank}
            method |= {"pure_draft_prefix_len": pure_prefix, "shift_label": bool(shape.shift)}
        case MarkovHeadSpec() as head:
            method |= _markov_keys(head)
            # DeepSpec and vLLM look at the top level, and vLLM gives the name DSparkDraftModel to another model.
            config |= {**method, "architectures": ["Qwen3DSparkModel"], "sample_from_anchor": True}
            method["projector_type"] = "dspark"
            method["attention_mode"] = "mha" if shape.num_heads == shape.num_kv_heads else "gqa"
        case DFlash2Spec() as head:
            config["architectures"] = ["DFlash2DraftModel"]
            method |= asdict(head)
        case CustomSpec(name):
            config["architectures"] = [name]  # which no server knows, so none serves the backbone without its head
            method |= {"projector_type": "custom", "shift_label": bool(shape.shift)}
    return config


def deepspec_config(shape: Architecture, num_anchors: int | None, dtype: str) -> Json:
    return {key: value for key, value in sglang_config(shape, num_anchors, dtype).items() if key != "dflash_config"}


def llama_cpp_config(shape: Architecture, num_anchors: int | None, dtype: str) -> Json:
    """For its converter, which would otherwise scale the embeddings of a Gemma target."""
    config = sglang_config(shape, num_anchors, dtype)
    if shape.head is None and shape.draft_vocab_size:  # only its DSpark class reads `d2t`, and that needs no head
        config |= {"architectures": ["DSparkDraftModel"], "sample_from_anchor": False}
    return config if isinstance(shape.head, Eagle3Spec) else config | {"input_embedding_scale": 1.0}


def speculators_config(shape: Architecture, target: str, target_architectures: list[str], dtype: str) -> Json:
    algorithm, states = method_name(shape), [layer + 1 for layer in shape.target_layer_ids]  # 0 is the embedding
    classes = {"dflash": "DFlash", "dspark": "DSpark", "dflash2": "DFlash2", "eagle3": "Eagle3"}
    config = {
        "architectures": [f"{classes[algorithm]}DraftModel"],
        "speculators_model_type": algorithm,
        "speculators_config": {
            "algorithm": algorithm,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": shape.proposals}],
            "verifier": {"name_or_path": target, "architectures": target_architectures},
        },
        "transformer_layer_config": _backbone(shape, dtype),
        "draft_vocab_size": shape.output_size,
        "tie_word_embeddings": False,
        "dtype": dtype,
    }
    if isinstance(shape.head, Eagle3Spec):  # with every switch, since readers' defaults differ
        return config | {"eagle_aux_hidden_state_layer_ids": states, **asdict(shape.head)}
    config |= {"aux_hidden_state_layer_ids": states, "block_size": shape.block_size}
    config |= {"mask_token_id": shape.mask_token_id, "sample_from_anchor": bool(shape.shift)}
    if shape.sliding_layers:
        config["sliding_window_non_causal"] = not shape.causal_layers
    if isinstance(shape.head, DFlash2Spec):
        return config | asdict(shape.head)
    return config | (_markov_keys(shape.head) if isinstance(shape.head, MarkovHeadSpec) else {})


def lockstep_keys(shape: Architecture) -> Json:
    """What only we read back."""
    window = {"window_from_anchor": shape.window_from_anchor} if shape.sliding_layers else {}
    return window | ({"ttt_steps": shape.block_size} if isinstance(shape.head, Eagle3Spec) else {})


def _sglang_eagle3(shape: Architecture, switches: Eagle3Spec, dtype: str) -> Json:
    """SpecForge reads `norm_output: false` as leaving out the final norm, so a switch that is off is not written."""
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        **_backbone(shape, dtype),
        "draft_vocab_size": shape.output_size,
        "num_target_layers": shape.num_target_layers,
        # vLLM and llama.cpp count the embedding as state 0, and SGLang counts layers.
        "eagle_aux_hidden_state_layer_ids": [layer + 1 for layer in shape.target_layer_ids],
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": list(shape.target_layer_ids)},
        **{name: True for name, is_on in asdict(switches).items() if is_on},
    }


def _backbone(shape: Architecture, dtype: str) -> Json:
    kinds = ["sliding_attention" if shape.window(layer) else "full_attention" for layer in range(shape.num_layers)]
    window = {"sliding_window": shape.sliding_window, "use_sliding_window": True} if shape.sliding_layers else {}
    return {
        "model_type": "llama" if isinstance(shape.head, Eagle3Spec) else "qwen3",
        **{key: getattr(shape, field) for field, key in BACKBONE_KEYS.items()},
        # Readers differ in where they look for the RoPE base, and silently use a default, so it is written twice.
        "rope_theta": shape.rope_theta,
        "rope_scaling": None,
        "rope_parameters": {"rope_theta": shape.rope_theta, "rope_type": "default"},
        "hidden_act": "silu",
        "layer_types": kinds,
        **window,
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

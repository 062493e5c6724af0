"""A tiny random model of any family in transformers, made by shrinking the sizes in its default config."""

import dataclasses
import re
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

VOCABULARY, WINDOW = 264, 8

# The first pattern that matches a whole key gives its size, if the default is larger.
_SIZES = {
    r"(unpadded_|decoder_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"sliding_window(_size)?|window_size|attention_(chunk|window)_size|local_attention(_window_len)?": WINDOW,
    r"index_topk|keep_window_size": 2 * WINDOW,
    r"num_hidden_layers|n(um)?_layers?|(num_)?(de|en)coder_layers|num_blocks|max_window_layers|num_layers_per_stack": 4,
    r"depth|conf_num_hidden_layers|n_(input|output|recurrent)_layers|num_kv_shared_layers": 2,
    r"first_k_dense_replace|num_dense_layers|n_shared_experts|num_shared_experts|n_groups?|topk_group": 1,
    r"(swa_)?num_key_value_heads|num_kv_heads|linear_num_key_heads|num_query_groups|o_groups": 2,
    r"num_experts_per_tok(en)?|moe_(topk|k)|top_k_experts|zero_expert_num": 2,
    r".*_heads|n_head|(n_routed|num_local|(moe_)?num)_experts": 4,
    r"qk_(no|ro)pe_head_dim|rotary_dim|kv_channels": 8,
    r"qk_head_dim|.*head_(dim|size)|.*d_head|dim_head|mamba_headdim|query_pre_attn_scalar": 16,
    r".*_(rank|lowrank|state_size|d_state|per_layer_input)|state_size|.*chunk_size": 16,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_inner|dff|dim_ff|mlp_dim|feed_forward_size": 96,
    r".*hidden_size.*|d_model|n_embd|emb_dim|.*embed(ding)?_(dim|size|proj_dim)|lru_width|vision_output_dim": 64,
    r"ngram_vocab_size_base|encoder_hash_byte_group_vocab|codebook_size|index_pool_size": 1024,
}
_LINEAR, _FULL, _SLIDING = "linear_attention", "full_attention", "sliding_attention"
_LOCAL, _HYBRID = {"layer_types": [_SLIDING, _FULL] * 2}, {"layer_types": [_LINEAR, _FULL] * 2}
_ALL_HEADS, _HEAD_SIZE = {"num_key_value_heads": 4}, {"head_dim": 16}
_EXPERTS = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
_INKLING = {"layer_types": ["hybrid_sliding", "hybrid"] * 2, "unpadded_vocab_size": VOCABULARY - 2}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
# What the patterns cannot know: sizes that depend on each other, and defaults that would leave a kind of layer out.
_CHANGES: dict[str, dict[str, Any]] = {
    **dict.fromkeys(
        ["gemma3_text", "gemma3n_text", "gemma4_text", "gemma4_unified_text", "kolibri1", "mellum", "laguna"], _LOCAL
    ),
    **dict.fromkeys(["bailing_hybrid", "kimi_linear"], _HYBRID),
    **dict.fromkeys(["inkling_text", "inkling2_text", "inkling2_loop_text"], _INKLING),
    "nemotron": _ALL_HEADS,
    **dict.fromkeys(["hunyuan_v1_dense", "hunyuan_v1_moe", "ministral"], _HEAD_SIZE),
    **dict.fromkeys(["deepseek_v2", "dots1"], _EXPERTS),
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {"rope_parameters": {_FULL: {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 96, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "emu3": {"vocabulary_map": {"<|extra_200|>": VOCABULARY - 1}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _MAMBA | _HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", _FULL] * 2},
    "lfm2_moe": {"layer_types": ["conv", _FULL] * 2},
    "lfm3": {"layer_types": ["conv", _FULL, "conv", _SLIDING]},
    "longcat_flash": {"head_dim": 8, "num_layers": 2},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 64,
        "indexer_compress_ratio": 4,
    },
    "reformer": {"axial_pos_embds_dim": [32, 32], "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": [_LINEAR, "hybrid"] * 2},
    "zamba2": {"layers_block_type": [_LINEAR, "hybrid"] * 2},
}


def tiny_config(family: str, **changes: Any) -> Any:
    """`changes` go to the text config."""
    default = AutoConfig.for_model(family)
    return type(default)(**_shrunk(default, changes))


def tiny_model(family: str, **changes: Any) -> Any:
    """With its vision and audio parts, if it has any, as such models are published."""
    config = tiny_config(family, **changes)
    is_whole = family in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and config.get_text_config() is not config
    torch.manual_seed(0)
    model = (AutoModelForImageTextToText if is_whole else AutoModelForCausalLM).from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for weight in model.parameters():  # so that nothing hides behind an initial 0 or 1, or a small logit
            weight.add_(torch.randn_like(weight), alpha=0.1)
    return model.eval()


def _shrunk(default: Any, changes: dict[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for field in dataclasses.fields(default):
        name, value = field.name, field.default
        if name in default.sub_configs:
            if (part := getattr(default, name)) is not None:
                options[name] = {
                    **_shrunk(part, changes if name == "text_config" else {}),
                    "model_type": part.model_type,
                }
        elif name.endswith(("token_id", "token_index")) and getattr(default, name) is not None:
            options[name] = {"pad": 0, "bos": 1, "eos": 2}.get(name[:3], VOCABULARY - 1)
        elif name == "is_decoder":
            options[name] = True
        elif type(value) is int:
            size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), value)
            options[name] = min(size, value)
    if "kv_lora_rank" in options:  # latent attention has no grouped keys
        options |= _ALL_HEADS
    return options | _CHANGES.get(default.model_type, {}) | ({} if "text_config" in options else changes)

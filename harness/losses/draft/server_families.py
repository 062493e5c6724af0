"""The targets whose hidden states each server can give a draft, by transformers' `model_type`.

Read from the sources of SGLang 1.0.1, vLLM 0.35.0 and llama.cpp f5e6915c2.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Model classes with `set_eagle3_layers_to_capture`, or its like for the other methods.
_SGLANG = _names("""
    deepseek_v2 deepseek_v3 deepseek_v32 exaone flint gemma4 gemma4_text gemma4_unified glm4_moe_lite glm5_next
    glm_moe_dsa gpt_oss internlm3 iquestcoder llama llama4 llama4_text mellum minimax_m3_vl ministral3 mistral phi3
    qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_omni_moe_thinker qwen3_vl
    qwen3_vl_moe qwen4_exp sarvam_mla
""")
SGLANG_EAGLE3 = _SGLANG | _names("""
    apertus exaone_moe gemma3 gemma3_text glm4_moe longcat_flash minimax_m2 param2moe qwen2 qwen2_5_vl qwen2_moe
    sarvam_moe
""")
SGLANG_DFLASH = _SGLANG | _names("""
    beam ergo inkling_mm_model laguna lfm2 lfm2_moe lfm2_vl mimo_v2_flash muse_glimmer muse_spark nemotron_h
    nemotron_h_omni
""")
SGLANG_DSPARK = SGLANG_DFLASH | _names("deepseek_v4 inkling2 inkling2_loop kimi_linear")

# Model classes with `SupportsEagle3`, which every method needs, and those that its transformers backend would run.
VLLM = _names("""
    afmoe apertus arcee axk2 beam bitnet codegen cohere2_moe cohere_compass cwm dbrx deepseek_v2 deepseek_v3
    deepseek_v32 deepseek_v4 diffllama doge dots1 ergo ernie4_5 exaone exaone4_5 gemma gemma4 gemma4_text
    gemma4_unified glm glm5_next glm_moe_dsa gpt_bigcode gpt_neox gpt_oss gptj granite granite_swa granitemoe
    granitemoe_swa granitemoeshared helium hunyuan_v1_dense inkling2 inkling2_loop internlm3 iquestcoder jais2
    jetmoe kimi_linear kolibri1_1 laguna lfm3 llama llama4 llama4_text llava mimo_v2_flash minicpm3 minicpm5_moe
    minicpm_ocr minicpmv4_6 minicpmv4_7 minimax_m2 minimax_m3_vl ministral ministral3 mistral mistral3
    modernbert-decoder muse_glimmer muse_spark nanochat nemotron_h nemotron_h_omni olmo olmo2 olmo3 persimmon phi
    phi3 phimoe qwen2 qwen2_5_vl qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next
    qwen3_omni_moe_thinker qwen3_vl qwen3_vl_moe qwen4_exp sarvam_mla seed_oss smollm3 solar_open stablelm
    starcoder2 vaultgemma youtu
""")

# Graphs that set `t_layer_inp`.
LLAMA_CPP = _names("""
    bamba deepseek_v4 exaone flint gemma4 gemma4_text gemma4_unified gpt_oss granite granite4_vision granite_swa
    granitemoe granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_dense hunyuan_vl internlm3 iquestcoder
    lfm2 lfm2_moe lfm3 lfm3_vl llama llava mimo_v2_flash minicpm_ocr minicpmv4_6 minicpmv4_7 minimax minimax_m2
    minimax_m3_vl mistral mistral_large4 mixtral muse_glimmer muse_spark nemotron_h qwen3 qwen3_5 qwen3_5_moe
    qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_vl qwen4_exp qwen4_exp_text zaya
""")

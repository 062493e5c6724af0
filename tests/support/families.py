"""Tiny random models of the families that users bring."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from harness.models.tiny import tiny_tokenizer
from scripts.families.shrink import tiny_model

_SIZES = {"vocab_size": 264, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
_GATED = {"intermediate_size": 48, "num_key_value_heads": 2}
_PLAIN = {"gpt2": {}, "bloom": {}, **dict.fromkeys(["llama", "qwen2", "qwen3", "mistral", "mixtral"], _GATED)}


def family_model(family, **changes):
    """The plain families have 3 layers of width 32. Any other is as the survey makes it, with 4 of width 64."""
    if family not in _PLAIN:
        return tiny_model(family, **changes)
    options = {**_SIZES, **_PLAIN[family], "initializer_range": 0.2, **changes}
    tokens = {"bos_token_id": None, "eos_token_id": 2, "pad_token_id": 0}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **options, **tokens))


def save_family(folder, family, **changes):
    family_model(family, **changes).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return f"model.name='{folder}'"

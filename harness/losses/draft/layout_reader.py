"""Reads a draft's `config.json` in any layout. A key that changes the mathematics is honoured or refused."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from harness.losses.draft.architecture import (
    Architecture,
    CustomSpec,
    DFlash2Spec,
    Eagle3Spec,
    GruHeadSpec,
    HeadSpec,
    MarkovHeadSpec,
    eagle3_layers,
)
from harness.losses.draft.layouts import BACKBONE_KEYS

Keys = Mapping[str, Any]

_EAGLE3_STEPS = 7  # where a config does not say; a chain may have any length
# Keys that servers or trainers act on and we do not, each with the values at which it does nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "model_type": ("qwen3", "llama"),
    "speculators_model_type": ("dflash", "dflash2", "dspark", "eagle3"),
    "projector_type": ("domino", "dspark", "custom"),
    "attention_mode": ("gqa", "mha"),
    "hidden_act": ("silu",),
    "rope_type": ("default",),
    "partial_rotary_factor": (1,),
    "logit_scale": (1,),
    "output_multiplier": (1,),
    "input_embedding_scale": (1,),
    "attention_value_scale": (1,),
    "is_neox_style": (True,),
    "use_aux_hidden_state": (True,),
    **dict.fromkeys(("final_logit_softcapping", "use_gemma_norm", "has_own_lm_head", "parallel_drafting"), (False,)),
    **dict.fromkeys(("attention_sink_bias", "add_swa_attention_sink_bias", "dspark_draft_topk"), (False,)),
}
# Servers keep their options in these sections, so any other key there may change the result.
_KNOWN_OPTIONS = {
    *("target_layer_ids", "mask_token_id", "block_size", "num_target_layers", "sample_from_anchor", "shift_label"),
    *("causal", "use_swa", "swa_window_size", "gru_hidden_dim", "emb_dim", "pure_draft_prefix_len"),
    *("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov"),
    *("confidence_head_alpha", "eagle_aux_hidden_state_layer_ids"),
    *(field.name for spec in (DFlash2Spec, Eagle3Spec) for field in fields(spec)),
    *_NEUTRAL,
}


def read_config(config: Keys, target_layers: int | None = None) -> Architecture:
    """Raises KeyError for a missing key, and ValueError for an unsupported architecture.

    `target_layers` is the target's depth, for an EAGLE-3 draft that leaves its layers to the server.
    """
    backbone = config.get("transformer_layer_config", config)
    options = {**(config.get("dflash_config") or {}), **(config.get("eagle_config") or {})}
    rope = {**(backbone.get("rope_parameters") or {}), **(backbone.get("rope_scaling") or {})}
    keys = {**config, **backbone, **options, **rope, "rope_type": rope.get("type") or rope.get("rope_type")}
    _refuse_unsupported(keys, options)
    head, shift = _read_head(keys, [*config.get("architectures", ()), ""][0])
    is_eagle3, heads = isinstance(head, Eagle3Spec), backbone["num_attention_heads"]
    sizes = {"head_dim": backbone["hidden_size"] // heads, "num_key_value_heads": heads}
    sizes |= {key: value for key, value in backbone.items() if value is not None}
    if is_eagle3 and sizes["num_hidden_layers"] != 1:
        raise ValueError(f"it has {sizes['num_hidden_layers']} layers, and EAGLE-3 is supported with one")
    return Architecture(
        **{field: sizes[key] for field, key in BACKBONE_KEYS.items()},
        rope_theta=float(
            keys.get("rope_theta") or (10_000 if is_eagle3 else backbone["rope_theta"])
        ),  # Llama's default
        num_target_layers=keys.get("num_target_layers", 0),  # speculators does not record it
        target_layer_ids=_target_layers(config, options, target_layers if is_eagle3 else None),
        mask_token_id=0 if is_eagle3 else keys["mask_token_id"],
        block_size=_eagle3_steps(config) if is_eagle3 else keys["block_size"],
        shift=shift,
        head=head,
        draft_vocab_size=None if (size := keys.get("draft_vocab_size")) == backbone["vocab_size"] else size,
        **_read_masks(keys, is_eagle3=is_eagle3),
    )


def _refuse_unsupported(keys: Keys, options: Keys) -> None:
    for key, neutral in {**_NEUTRAL, "target_hidden_size": (keys["hidden_size"],)}.items():
        if keys.get(key) not in (None, *neutral):
            raise ValueError(f"its {key} is {keys[key]}, and only {' or '.join(map(str, neutral))} is supported")
    if unknown := sorted(key for key in options.keys() - _KNOWN_OPTIONS if options[key] not in (None, False)):
        raise ValueError(f"it sets {', '.join(unknown)}, which may change what it computes")


def _read_head(keys: Keys, class_name: str) -> tuple[HeadSpec, int]:
    kind = f"{keys.get('speculators_model_type', '')} {class_name}".lower()
    if keys.get("projector_type") == "custom":
        return CustomSpec(class_name), int(keys["shift_label"])
    if "eagle3" in kind or ("draft_vocab_size" in keys and "block_size" not in keys):
        if keys["model_type"] != "llama":
            raise ValueError(f"its layer is {keys['model_type']}'s, and EAGLE-3 is supported with llama's")
        return Eagle3Spec(**{field.name: bool(keys.get(field.name)) for field in fields(Eagle3Spec)}), 1
    if keys.get("projector_type") == "domino":
        gru = GruHeadSpec(keys["gru_hidden_dim"], keys["emb_dim"], keys["pure_draft_prefix_len"])
        return gru, int(keys.get("shift_label", False))
    shift = int(keys.get("sample_from_anchor", "markov_rank" in keys or keys.get("shift_label", False)))
    if shift != bool(keys.get("markov_rank")):
        raise ValueError("it is neither DFlash nor DSpark: it has the label alignment of one and the head of the other")
    if shift:
        return MarkovHeadSpec(keys["markov_head_type"], keys["markov_rank"], keys["confidence_head_with_markov"]), 1
    if "dflash2" in kind or keys.get("selector_rank"):
        return DFlash2Spec(**{field.name: keys[field.name] for field in fields(DFlash2Spec)}), 0
    return None, 0


def _target_layers(config: Keys, options: Keys, depth: int | None) -> tuple[int, ...]:
    """Keys at the top level that count states, where 0 is the embedding, come first."""
    states = config.get("aux_hidden_state_layer_ids") or config.get("eagle_aux_hidden_state_layer_ids")
    layers = [state - 1 for state in states or ()] or options.get("eagle_aux_hidden_state_layer_ids")
    stated = {"target_layer_ids": eagle3_layers(depth)} if depth else {}
    layers = layers or {**stated, **config, **options}["target_layer_ids"]
    if not layers or layers != sorted(set(layers)) or layers[0] < 0:
        raise ValueError(f"it reads the target's layers {layers}, which must be distinct, increasing and from 0")
    return tuple(layers)


def _eagle3_steps(config: Keys) -> int:
    methods = config.get("speculators_config", {}).get("proposal_methods") or [{}]
    return config.get("lockstep", {}).get("ttt_steps") or methods[0].get("speculative_tokens") or _EAGLE3_STEPS


def _read_masks(keys: Keys, *, is_eagle3: bool) -> dict[str, Any]:
    """As the trainer of that layout masks: speculators, or else SpecForge with the servers' further keys."""
    every, kinds = tuple(range(keys["num_hidden_layers"])), keys.get("layer_types") or []
    if other := set(kinds) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"it has layers of the type {min(other)}")
    declared = tuple(layer for layer, kind in enumerate(kinds) if kind == "sliding_attention")
    if not kinds and keys.get("use_sliding_window"):  # as Qwen3's config derives them
        declared = every[keys.get("max_window_layers", len(every)) :]
    sliding = declared or every * bool(keys.get("use_swa"))
    window = keys.get("swa_window_size") or keys.get("sliding_window")
    if sliding and not window:
        raise ValueError("it has sliding_attention layers and no sliding_window")
    if method := keys.get("speculators_model_type"):
        causal = () if keys.get("sliding_window_non_causal", method == "dflash2") else declared
    else:
        stated = next((keys[key] for key in ("is_causal", "causal") if keys.get(key) is not None), None)
        causal = declared if stated is None else every * bool(stated)
    return {
        "sliding_window": window if sliding else None,
        "sliding_layers": sliding,
        "window_from_anchor": bool(sliding) and keys.get("lockstep", {}).get("window_from_anchor", bool(method)),
        "causal_layers": () if is_eagle3 else causal,
    }

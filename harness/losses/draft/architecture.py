"""A draft's architecture and hyperparameters, and the defaults that it takes from its target."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from harness.config.fields import Positive, PositiveInt
from harness.errors import UserError

_HEAD_SIZE = 64  # for a target without attention


@dataclass(frozen=True)
class MarkovHeadSpec:
    kind: str  # vanilla, gated or rnn
    rank: int
    feeds_confidence: bool


@dataclass(frozen=True)
class GruHeadSpec:
    state_size: int
    rank: int
    pure_prefix: int  # depths up to this get no correction


HeadSpec = MarkovHeadSpec | GruHeadSpec | None  # DSpark, Domino, DFlash


@dataclass(frozen=True)
class Architecture:
    """A draft uses Qwen3's layer design, whatever the family of its target."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rms_norm_eps: float
    rope_theta: float
    max_positions: int
    num_target_layers: int
    target_layer_ids: tuple[int, ...]
    mask_token_id: int
    block_size: int
    shift: int  # slot k predicts the token k + shift positions after the anchor
    head: HeadSpec
    draft_vocab_size: int | None = None

    @property
    def output_size(self) -> int:
        return self.draft_vocab_size or self.vocab_size

    @property
    def proposals(self) -> int:
        return self.block_size - 1 + self.shift


@dataclass(frozen=True)
class DraftHyperparameters:
    """The keys under `loss` that every draft method reads in training."""

    num_anchors: PositiveInt
    head_lr_scale: Positive
    attention: Literal["auto", "sdpa", "flex"]
    chunk_size: PositiveInt | None

    @property
    def gamma(self) -> float | None:
        """A slot's loss weight is exp(-(depth - 1) / gamma); None means equal weights."""
        return getattr(self, "loss_decay_gamma", None)


def backbone_sizes(target: Any) -> dict[str, Any]:
    """From the target's config, and from its first layer where layers differ. What it lacks gets a common default."""
    layer, hidden = target.per_layer_config[0], target.hidden_size

    def setting(name: str, default: Any) -> Any:
        value = getattr(layer, name, None)
        value = value[0] if isinstance(value, list | tuple) else value
        return value if isinstance(value, int | float) and value > 0 else default

    heads = setting("num_attention_heads", max(1, hidden // _HEAD_SIZE))
    kv_heads, head_size = setting("num_key_value_heads", heads), setting("head_dim", hidden // heads)
    rope = getattr(target, "rope_parameters", None) or {}
    rope = rope.get("full_attention") or rope  # as the draft's layers see the whole context
    return {
        "vocab_size": target.vocab_size,
        "hidden_size": hidden,
        "intermediate_size": setting("intermediate_size", 4 * hidden),
        "num_heads": heads,
        "num_kv_heads": math.gcd(heads, kv_heads),
        "head_dim": head_size + head_size % 2,  # RoPE turns pairs
        "rms_norm_eps": setting("rms_norm_eps", 1e-6),
        "rope_theta": float(rope.get("rope_theta") or 10_000),
        "max_positions": setting("max_position_embeddings", 32_768),
    }


def choose_target_layers(requested: list[int] | None, draft_layers: int, target_layers: int) -> tuple[int, ...]:
    """By default one target layer per draft layer, evenly spaced; fewer if the target is too shallow."""
    last = target_layers - 2  # servers cannot return the final layer's hidden states
    if last < 0:
        raise UserError("The target has one layer, and a draft cannot read the last. Choose a deeper model.name.")
    if requested is not None:
        if requested[-1] > last:
            raise UserError(
                f"loss.target_layer_ids={requested} is out of range for a target of {target_layers} layers. "
                f"Use ids from 0 to {last}."
            )
        return tuple(requested)
    if draft_layers == 1:
        spread = [target_layers // 2]
    else:
        spread = [round(1 + layer * (target_layers - 4) / (draft_layers - 1)) for layer in range(draft_layers)]
    return tuple(sorted({min(max(layer_id, 0), last) for layer_id in spread}))


def choose_mask_token(requested: int | None, tokenizer: Any, vocab_size: int) -> int:
    if requested is not None and requested >= vocab_size:
        raise UserError(f"loss.mask_token_id={requested} is not in the target's vocabulary. Use 0 to {vocab_size - 1}.")
    spare_row = len(tokenizer)
    special = (tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id)
    for candidate in (requested, tokenizer.mask_token_id, spare_row, *special):
        if candidate is not None and candidate < vocab_size:
            return int(candidate)
    raise UserError("The tokeniser has no mask, pad, end or unknown token. Set loss.mask_token_id to a rare token.")

"""A draft's architecture and hyperparameters, and the defaults that it takes from its target."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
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


@dataclass(frozen=True)
class DFlash2Spec:
    selector_rank: int
    selector_top_k: int
    conv_kernel_size: int
    conv_group_size: int


@dataclass(frozen=True)
class Eagle3Spec:
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False


@dataclass(frozen=True)
class CustomSpec:
    """A user's own method. Only a config's `_target_` gives `build`, so a saved draft never chooses code to run."""

    name: str
    build: Callable[["Architecture"], Any] | None = field(default=None, compare=False)


HeadSpec = MarkovHeadSpec | GruHeadSpec | DFlash2Spec | Eagle3Spec | CustomSpec | None  # None is DFlash
RowLoss = Literal["ce", "kl", "tv", "lk", "nla"]


@dataclass(frozen=True)
class Architecture:
    """A block draft has Qwen3's layer design and EAGLE-3 has Llama's, whatever the family of the target."""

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
    block_size: int  # for EAGLE-3, the steps of its chain
    shift: int  # slot k predicts the token k + shift positions after the anchor
    head: HeadSpec
    draft_vocab_size: int | None = None
    sliding_window: int | None = None
    sliding_layers: tuple[int, ...] = ()
    window_from_anchor: bool = False  # as speculators trains; otherwise it moves with the slot, as in the servers
    causal_layers: tuple[int, ...] = ()  # in which a slot sees no later slot of its block

    @property
    def lead(self) -> int:
        """How many positions a block starts before its anchor. EAGLE-3 pairs each token with the state before it."""
        return int(isinstance(self.head, Eagle3Spec))

    def window(self, layer: int) -> int | None:
        return self.sliding_window if layer in self.sliding_layers else None

    @property
    def output_size(self) -> int:
        return self.draft_vocab_size or self.vocab_size

    @property
    def proposals(self) -> int:
        return self.block_size - 1 + self.shift


@dataclass(frozen=True)
class DraftHyperparameters:
    """The keys under `loss` that every draft method reads in training."""

    num_anchors: PositiveInt | None
    head_lr_scale: Positive
    attention: Literal["auto", "sdpa", "flex"]
    chunk_size: PositiveInt | None
    row_loss: RowLoss = field(default="ce", kw_only=True)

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


def spread_layers(draft_layers: int, target_layers: int) -> list[int]:
    """One target layer per draft layer, evenly spaced."""
    if draft_layers == 1:
        return [target_layers // 2]
    return [round(1 + layer * (target_layers - 4) / (draft_layers - 1)) for layer in range(draft_layers)]


def eagle3_layers(target_layers: int) -> list[int]:
    """Those that the servers read unless a draft names others."""
    return [1, target_layers // 2 - 1, target_layers - 4]


def choose_target_layers(requested: list[int] | None, default: list[int], target_layers: int) -> tuple[int, ...]:
    """A shallow target gets fewer than `default` has."""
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
    return tuple(sorted({min(max(layer_id, 0), last) for layer_id in default}))


def choose_mask_token(requested: int | None, tokenizer: Any, vocab_size: int) -> int:
    if requested is not None and requested >= vocab_size:
        raise UserError(f"loss.mask_token_id={requested} is not in the target's vocabulary. Use 0 to {vocab_size - 1}.")
    spare_row = len(tokenizer)
    special = (tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id)
    for candidate in (requested, tokenizer.mask_token_id, spare_row, *special):
        if candidate is not None and candidate < vocab_size:
            return int(candidate)
    raise UserError("The tokeniser has no mask, pad, end or unknown token. Set loss.mask_token_id to a rare token.")

"""A Qwen3 decoder layer whose keys and values also come from the target's features."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu
from torch.utils.checkpoint import checkpoint

from harness.distributed.device import is_cpu
from harness.losses.chunks import product_dtype
from harness.losses.draft.architecture import Architecture
from harness.losses.draft.attention import Attend, KeysValues


def _recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """On an accelerator, elementwise results are computed again in backward: they are half of a layer's activations.

    Recomputation stops at the last tensor that backward needs, so a final matrix product runs only once.
    """
    if is_cpu(inputs[0].device) or not torch.is_grad_enabled():
        return function(*inputs)
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)


class RMSNorm(nn.RMSNorm):
    """Always computes in float32."""

    def forward(self, rows: Tensor) -> Tensor:
        return rms_norm(rows.float(), self.weight.shape, self.weight.float(), self.eps)


class Rope(NamedTuple):
    """RoPE at given positions. It rotates each pair of channels (i, i + head size / 2)."""

    cos: Tensor  # [rows, head size / 2]
    sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, architecture: Architecture) -> "Rope":
        exponents = torch.arange(0, architecture.head_dim, 2, device=positions.device) / architecture.head_dim
        angles = positions[:, None] * architecture.rope_theta**-exponents
        return cls(angles.cos(), angles.sin())

    def rotate(self, heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, dim=-1)
        return torch.cat([first * self.cos - second * self.sin, second * self.cos + first * self.sin], dim=-1)


class Attention(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        hidden, self.head_dim = architecture.hidden_size, architecture.head_dim
        self.q_proj = nn.Linear(hidden, architecture.num_heads * self.head_dim, bias=False)
        self.k_proj = nn.Linear(hidden, architecture.num_kv_heads * self.head_dim, bias=False)
        self.v_proj = nn.Linear(hidden, architecture.num_kv_heads * self.head_dim, bias=False)
        self.o_proj = nn.Linear(architecture.num_heads * self.head_dim, hidden, bias=False)
        self.q_norm = RMSNorm(self.head_dim, architecture.rms_norm_eps)
        self.k_norm = RMSNorm(self.head_dim, architecture.rms_norm_eps)

    def queries(self, rows: Tensor, rope: Rope) -> Tensor:
        return rope.rotate(_recomputed(self.q_norm, self._heads(self.q_proj(rows))))

    def keys_values(self, rows: Tensor, rope: Rope) -> KeysValues:
        keys = rope.rotate(_recomputed(self.k_norm, self._heads(self.k_proj(rows))))
        return KeysValues(keys, self._heads(self.v_proj(rows)))

    def _heads(self, rows: Tensor) -> Tensor:
        return rows.unflatten(-1, (-1, self.head_dim)).transpose(0, 1)  # [heads, rows, head size]


class MLP(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(architecture.hidden_size, architecture.intermediate_size, bias=False)
        self.up_proj = nn.Linear(architecture.hidden_size, architecture.intermediate_size, bias=False)
        self.down_proj = nn.Linear(architecture.intermediate_size, architecture.hidden_size, bias=False)

    def forward(self, rows: Tensor) -> Tensor:
        return _recomputed(lambda gate, up: self.down_proj(silu(gate) * up), self.gate_proj(rows), self.up_proj(rows))


class Layer(nn.Module):
    def __init__(self, architecture: Architecture, number: int) -> None:
        super().__init__()
        self.number = number
        self.input_layernorm = RMSNorm(architecture.hidden_size, architecture.rms_norm_eps)
        self.self_attn = Attention(architecture)
        self.post_attention_layernorm = RMSNorm(architecture.hidden_size, architecture.rms_norm_eps)
        self.mlp = MLP(architecture)

    def forward(self, slots: Tensor, slot_rope: Rope, context: Tensor, context_rope: Rope, attend: Attend) -> Tensor:
        """Every layer reads the same `context`, which none updates or normalises again."""
        dtype = product_dtype(slots)  # cast once, or autocast would keep a copy for each product
        attention, normed = self.self_attn, _recomputed(self.input_layernorm, slots).to(dtype)
        attended = attend(
            self.number,
            attention.queries(normed, slot_rope),
            attention.keys_values(context, context_rope),
            attention.keys_values(normed, slot_rope),
        )
        slots = slots + attention.o_proj(attended.transpose(0, 1).flatten(1))
        return slots + self.mlp(_recomputed(self.post_attention_layernorm, slots).to(dtype))

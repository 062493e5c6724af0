"""The parts of a draft's decoder layer, whose keys and values also come from the target's features."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, rms_norm, silu
from torch.utils.checkpoint import checkpoint

from harness.distributed.device import is_cpu
from harness.losses.chunks import product_dtype
from harness.losses.draft.architecture import Architecture, DFlash2Spec
from harness.losses.draft.attention import Attend, KeysValues

INITIAL_STD = 0.02


def recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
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
    def __init__(self, architecture: Architecture, input_size: int, *, qk_norm: bool) -> None:
        super().__init__()
        self.head_dim = architecture.head_dim
        self.q_proj = nn.Linear(input_size, architecture.num_heads * self.head_dim, bias=False)
        self.k_proj = nn.Linear(input_size, architecture.num_kv_heads * self.head_dim, bias=False)
        self.v_proj = nn.Linear(input_size, architecture.num_kv_heads * self.head_dim, bias=False)
        self.o_proj = nn.Linear(architecture.num_heads * self.head_dim, architecture.hidden_size, bias=False)
        self.q_norm = RMSNorm(self.head_dim, architecture.rms_norm_eps) if qk_norm else None
        self.k_norm = RMSNorm(self.head_dim, architecture.rms_norm_eps) if qk_norm else None

    def queries(self, rows: Tensor, rope: Rope) -> Tensor:
        return rope.rotate(self._heads(self.q_proj(rows), self.q_norm))

    def keys_values(self, rows: Tensor, rope: Rope) -> KeysValues:
        return KeysValues(rope.rotate(self._heads(self.k_proj(rows), self.k_norm)), self._heads(self.v_proj(rows)))

    def output(self, attended: Tensor) -> Tensor:
        return self.o_proj(attended.transpose(0, 1).flatten(1))

    def _heads(self, rows: Tensor, norm: RMSNorm | None = None) -> Tensor:
        heads = rows.unflatten(-1, (-1, self.head_dim)).transpose(0, 1)  # [heads, rows, head size]
        return recomputed(norm, heads) if norm else heads


class MLP(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(architecture.hidden_size, architecture.intermediate_size, bias=False)
        self.up_proj = nn.Linear(architecture.hidden_size, architecture.intermediate_size, bias=False)
        self.down_proj = nn.Linear(architecture.intermediate_size, architecture.hidden_size, bias=False)

    def forward(self, rows: Tensor) -> Tensor:
        return recomputed(lambda gate, up: self.down_proj(silu(gate) * up), self.gate_proj(rows), self.up_proj(rows))


class BlockConv(nn.Module):
    """DFlash2's causal convolutions within a block, before and after a sublayer. Their kernels depend on its input."""

    def __init__(self, architecture: Architecture, spec: DFlash2Spec) -> None:
        super().__init__()
        hidden, taps = architecture.hidden_size, spec.conv_kernel_size
        self._block_size, self._groups = architecture.block_size, hidden // spec.conv_group_size
        identity = pad(torch.ones(2, 1, hidden), (0, 0, 0, taps - 1))
        self.base_kernel = nn.Parameter(identity)  # [before or after, taps, hidden]
        self.kernel_projection = nn.Linear(hidden, 2 * taps * self._groups, bias=False)

    def forward(self, sublayer: Callable[[Tensor], Tensor], normed: Tensor) -> Tensor:
        base = self.base_kernel.unflatten(2, (self._groups, -1))
        delta = self.kernel_projection(normed).view(-1, self._block_size, *base.shape[:3], 1)
        output = sublayer(recomputed(_convolve, normed, base[0], delta[:, :, 0]))
        return recomputed(_convolve, output, base[1], delta[:, :, 1])


def _convolve(rows: Tensor, base: Tensor, delta: Tensor) -> Tensor:
    """`base` is [taps, groups, group size], and `delta` [blocks, block size, taps, groups, 1]."""
    size = delta.shape[1]
    padded = pad(rows.view(-1, size, *base.shape[1:]), (0, 0, 0, 0, len(base) - 1, 0))
    first = len(base) - 1
    taps = [(base[tap] + delta[:, :, tap]) * padded[:, first - tap : first - tap + size] for tap in range(len(base))]
    return sum(taps[1:], taps[0]).reshape(rows.shape).to(rows.dtype)


class Layer(nn.Module):
    """Of a block draft."""

    def __init__(self, architecture: Architecture, number: int) -> None:
        super().__init__()
        self.number, head = number, architecture.head
        self.input_layernorm = RMSNorm(architecture.hidden_size, architecture.rms_norm_eps)
        self.self_attn = Attention(architecture, architecture.hidden_size, qk_norm=True)
        self.post_attention_layernorm = RMSNorm(architecture.hidden_size, architecture.rms_norm_eps)
        self.mlp = MLP(architecture)
        self.attention_conv = BlockConv(architecture, head) if isinstance(head, DFlash2Spec) else None
        self.mlp_conv = BlockConv(architecture, head) if isinstance(head, DFlash2Spec) else None

    def forward(self, slots: Tensor, slot_rope: Rope, context: Tensor, context_rope: Rope, attend: Attend) -> Tensor:
        """Every layer reads the same `context`, which none updates or normalises again."""
        dtype = product_dtype(slots)  # cast once, or autocast would keep a copy for each product

        def attention(rows: Tensor) -> Tensor:
            project = self.self_attn
            queries, seen = project.queries(rows, slot_rope), project.keys_values(context, context_rope)
            return project.output(attend(self.number, queries, seen, project.keys_values(rows, slot_rope)))

        for norm, sublayer, conv in (
            (self.input_layernorm, attention, self.attention_conv),
            (self.post_attention_layernorm, self.mlp, self.mlp_conv),
        ):
            normed = recomputed(norm, slots).to(dtype)
            slots = slots + (conv(sublayer, normed) if conv else sublayer(normed))
        return slots


def initialise_normal(*parts: nn.Module) -> None:
    for module in (module for part in parts for module in part.modules()):
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=INITIAL_STD)
        if isinstance(module, nn.Linear) and module.bias is not None:
            nn.init.zeros_(module.bias)

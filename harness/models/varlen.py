"""Causal attention within each document of a packed row, as one operator that `torch.compile` can trace.

Tensors are [row, heads, head size], and `boundaries` holds each document's start and then the row's length.
CUDA has a kernel for this. On a CPU the operator calls torch's kernel for each document.
"""

import inspect
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from harness.distributed.device import is_cpu

# torch 2.11 has no such switch, and takes fewer key heads than query heads without it.
_GQA: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def attend(
    query: Tensor, key: Tensor, value: Tensor, boundaries: Tensor, longest: int, window: int | None, scale: float | None
) -> Tensor:
    """A token sees the last `window` tokens, itself included."""
    if is_cpu(query.device):
        return _on_cpu(query, key, value, boundaries, longest, window, scale)[0]
    sides = (-1 if window is None else window - 1, 0)
    result: Any = varlen_attn(
        query, key, value, boundaries, boundaries, longest, longest, scale=scale, window_size=sides, **_GQA
    )
    return result


def window_mask(length: int, window: int | None, device: torch.device) -> Tensor | None:
    """None, which means causal, unless the document is longer than the window."""
    if window is None or length <= window:
        return None
    return torch.ones(1, 1, length, length, dtype=torch.bool, device=device).tril().triu(1 - window)


@torch.library.custom_op("lockstep::packed_attention", mutates_args=(), device_types="cpu")
def _on_cpu(
    query: Tensor, key: Tensor, value: Tensor, boundaries: Tensor, longest: int, window: int | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Also returns each token's log-sum-exp, for backward."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return _per_document(kernel, [query, key, value], boundaries, window, scale)  # type: ignore[return-value]


@torch.library.custom_op("lockstep::packed_attention_backward", mutates_args=(), device_types="cpu")
def _on_cpu_backward(
    operands: list[Tensor], boundaries: Tensor, longest: int, window: int | None, scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """`operands` are the output's gradient, then query, key, value, output and log-sum-exp."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    return _per_document(kernel, operands, boundaries, window, scale)  # type: ignore[return-value]


def _per_document(
    kernel: Any, operands: list[Tensor], boundaries: Tensor, window: int | None, scale: float | None
) -> tuple[Tensor, ...]:
    results = []
    for start, stop in pairwise(boundaries.tolist()):
        seen = window_mask(stop - start, window, boundaries.device)
        bias = None if seen is None else seen.to(operands[0].dtype).log()
        parts = (operand[start:stop].transpose(0, 1)[None] for operand in operands)
        results.append(kernel(*parts, 0.0, bias is None, attn_mask=bias, scale=scale))
    return tuple(torch.cat([part[0].transpose(0, 1) for part in parts]) for parts in zip(*results, strict=True))


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, inputs[3])
    ctx.options = inputs[4:]


def _backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *saved, boundaries = ctx.saved_tensors
    return *_on_cpu_backward([upstream, *saved], boundaries, *ctx.options), None, None, None, None


_on_cpu.register_autograd(_backward, setup_context=_keep_for_backward)
_on_cpu.register_fake(
    lambda query, *_: (query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32))
)
_on_cpu_backward.register_fake(lambda operands, *_: tuple(part.new_empty(part.shape) for part in operands[1:4]))

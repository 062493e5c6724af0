"""Attention over a packed row, within each document, so that it costs the sum of the squared lengths."""

import sys
from dataclasses import dataclass, field
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from harness.data.prefixes import SharedPrefixes, repeat_rows
from harness.distributed.device import FastPath, is_cpu, probe_tensors
from harness.distributed.tensors import move
from harness.models import varlen

IMPLEMENTATION = "lockstep_packed"  # it has no mask function, so transformers builds no [row, row] mask
_MAX_CUDA_HEAD_SIZE = 256
_PROBE_SEGMENTS = [150, 1, 41]


@dataclass
class Packing:
    """Passed to each attention layer as a keyword argument."""

    segments: list[int]
    shared: SharedPrefixes | None
    longest: int
    boundaries: Tensor | None  # for the variable-length call; None makes one call per document
    windows_seen: set[int | None] = field(default_factory=set)  # the layers' sliding windows, for `check_packing`

    @classmethod
    def of(cls, segments: list[int], shared: SharedPrefixes | None, device: torch.device, *, one_call: bool) -> Self:
        boundaries = torch.tensor([0, *accumulate(segments)], dtype=torch.int32)
        return cls(segments, shared, max(segments), move(boundaries, device) if one_call else None)


def varlen_path(heads: int, key_heads: int, head_size: int) -> FastPath:
    def probe(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        layer: Any = SimpleNamespace(num_key_value_groups=heads // key_heads)
        shapes = [(1, count, sum(_PROBE_SEGMENTS), head_size) for count in (heads, key_heads, key_heads)]
        inputs, results = [part.requires_grad_() for part in probe_tensors(shapes, device, dtype)], []
        for window in (None, 16):
            packing = Packing.of(_PROBE_SEGMENTS, None, device, one_call=path.enabled)
            output, _ = _attend(layer, inputs[0], inputs[1], inputs[2], None, packing=packing, sliding_window=window)
            results += [output, *torch.autograd.grad(output.square().sum(), inputs)]
        return results

    def suits(kind: str, dtype: torch.dtype) -> bool:
        return heads > 0 and (kind == "cpu" or (kind == "cuda" and dtype == torch.bfloat16))

    path = FastPath("packed attention", probe, suits)
    return path


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _mask: None, **options: Any
) -> tuple[Tensor, None]:
    """Query, key and value are [1, heads, row, head size]; the result is [1, row, heads, head size]."""
    packing: Packing | None = options.pop("packing", None)
    if packing is None:
        raise ValueError("it does not pass keyword arguments on to its attention")
    window = options.get("sliding_window")
    if not torch.compiler.is_compiling():
        packing.windows_seen.add(window)
    parts = [part[0].transpose(0, 1) for part in (query, key, value)]  # token-major, so that copies are contiguous
    if shared := packing.shared:  # expand shared prefixes, for attention only
        parts = [repeat_rows(part, shared.origin) for part in parts]
    if packing.boundaries is not None and _fits_varlen(key, value, options):
        query, key, value = (part.to(value.dtype) for part in parts)  # under autocast, RoPE may leave two in float32
        attended = varlen.attend(query, key, value, packing.boundaries, packing.longest, window, options.get("scaling"))
    else:
        attended = _attend_per_document(module, parts, packing, options)
    return (attended.index_select(0, shared.distinct) if shared else attended)[None], None


def _fits_varlen(key: Tensor, value: Tensor, options: dict[str, Any]) -> bool:
    has_kernel = is_cpu(value.device) or (value.dtype == torch.bfloat16 and value.shape[-1] <= _MAX_CUDA_HEAD_SIZE)
    is_plain = not _needs_eager(options) and options.get("position_bias") is None
    return has_kernel and is_plain and key.shape[-1] == value.shape[-1]


def _needs_eager(options: dict[str, Any]) -> bool:
    """No fused kernel of torch's has capped scores or attention sinks."""
    return options.get("softcap") is not None or options.get("s_aux") is not None


@torch.compiler.disable  # type: ignore[untyped-decorator]  # the segments differ in every batch
def _attend_per_document(module: nn.Module, parts: list[Tensor], packing: Packing, options: dict[str, Any]) -> Tensor:
    results, window = [], options.get("sliding_window")
    for query, key, value in zip(
        *(part.transpose(0, 1)[None].split(packing.segments, 2) for part in parts), strict=True
    ):
        attention, mask = sdpa_attention_forward, varlen.window_mask(query.shape[2], window, query.device)
        if _needs_eager(options):
            attention = sys.modules[type(module).__module__].eager_attention_forward
            causal = query.new_ones(1, 1, query.shape[2], query.shape[2]).tril()
            mask = (causal if mask is None else mask.to(query.dtype)).log()
        results.append(attention(module, query, key, value, mask, **options)[0])
    return torch.cat(results, dim=1)[0]


AttentionInterface.register(IMPLEMENTATION, _attend)

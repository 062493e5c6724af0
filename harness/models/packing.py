"""Attention over a packed row, one document at a time, so that it costs the sum of the squared lengths."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from harness.data.prefixes import SharedPrefixes

IMPLEMENTATION = "lockstep_packed"  # it has no mask function, so transformers builds no [row, row] mask


@dataclass
class Packing:
    """Passed to each attention layer as a keyword argument."""

    segments: list[int]
    shared: SharedPrefixes | None
    windows_seen: set[int | None] = field(default_factory=set)  # the layers' sliding windows, for `check_packing`


@torch.compiler.disable  # type: ignore[untyped-decorator]  # the segments differ in every batch
def _attend_per_document(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _mask: None, **options: Any
) -> tuple[Tensor, None]:
    """Query, key and value are [1, heads, row, head size]; the result is [1, row, heads, head size]."""
    packing: Packing | None = options.pop("packing", None)
    if packing is None:
        raise ValueError("it does not pass keyword arguments on to its attention")
    window = options.get("sliding_window")
    packing.windows_seen.add(window)
    if shared := packing.shared:  # expand shared prefixes, for attention only
        query, key, value = (_select(part, shared.origin) for part in (query, key, value))
    documents = zip(*(part.split(packing.segments, dim=2) for part in (query, key, value)), strict=True)
    results = [sdpa_attention_forward(module, q, k, v, _window_mask(q, window), **options)[0] for q, k, v in documents]
    attended = torch.cat(results, dim=1)
    return attended[0].index_select(0, shared.distinct)[None] if shared else attended, None


def _select(heads: Tensor, positions: Tensor) -> Tensor:
    """index_select along the row of [1, heads, row, head size], in token-major order so that copies are contiguous."""
    return heads[0].transpose(0, 1).index_select(0, positions).transpose(0, 1)[None]


def _window_mask(query: Tensor, window: int | None) -> Tensor | None:
    """None, which means causal, unless the document is longer than the window."""
    length = query.shape[2]
    if window is None or length <= window:
        return None
    return torch.ones(1, 1, length, length, dtype=torch.bool, device=query.device).tril().triu(1 - window)


AttentionInterface.register(IMPLEMENTATION, _attend_per_document)

"""Drawing tokens. The random numbers come from the host, so a seed means the same on any device and in any batch."""

import torch
from torch import Tensor


def law(logits: Tensor, temperature: float) -> Tensor:
    logits = logits.float()
    return ((logits - logits.amax(-1, keepdim=True)) / temperature).softmax(-1)


def draw(weights: Tensor, uniform: Tensor | float) -> Tensor:
    """Invert the distribution function of `weights` [..., vocabulary], of any sum, at `uniform` [..., 1]."""
    cumulative = weights.cumsum(-1)
    total = cumulative[..., -1:]
    # In (0, total], so the first entry to reach it is in range and has weight.
    point = ((1 - uniform) * total).clamp_min(torch.finfo(total.dtype).tiny)
    return torch.searchsorted(cumulative, point).squeeze(-1)


def choose(logits: Tensor, temperature: float, uniform: Tensor | float) -> Tensor:
    return draw(law(logits, temperature), uniform) if temperature else logits.argmax(-1)

"""Drawing tokens. The random numbers come from the host, so a seed means the same on any device and in any batch."""

import numpy as np
import torch
from torch import Tensor


def softmax_at(logits: Tensor, temperature: float) -> Tensor:
    logits = logits.float()
    return ((logits - logits.amax(-1, keepdim=True)) / temperature).softmax(-1)


def draw(weights: Tensor, uniform: Tensor | float) -> Tensor:
    """Invert the distribution function of `weights` [..., vocabulary], of any sum, at `uniform` [..., 1]."""
    cumulative = weights.cumsum(-1)
    total = cumulative[..., -1:]
    # In (0, total], so the first entry to reach it is in range and has weight.
    point = ((1 - uniform) * total).clamp_min(torch.finfo(total.dtype).tiny)
    return torch.searchsorted(cumulative, point).squeeze(-1)


def most_likely(logits: Tensor) -> Tensor:
    return logits.max(-1).indices  # on a CPU, over twice as fast as argmax


def choose(logits: Tensor, temperature: float, uniform: Tensor | float) -> Tensor:
    return draw(softmax_at(logits, temperature), uniform) if temperature else most_likely(logits)


def accept_greedy(proposals: list[int], logits: Tensor) -> tuple[int, int]:
    """How many proposals pass, and the target's own next token. `logits` is [proposals + 1, vocabulary]."""
    best = most_likely(logits).tolist()
    accepted = next((depth for depth, token in enumerate(proposals) if token != best[depth]), len(proposals))
    return accepted, best[accepted]


def accept_sampled(proposals: list[int], p: Tensor, q: Tensor, rng: np.random.Generator) -> tuple[int, int]:
    """The same by rejection sampling: the tokens have the target's laws `p`, given that proposals came from `q`."""
    depths = list(range(len(proposals)))
    ratios = (p[depths, proposals] / q[depths, proposals]).tolist()
    accepted = next((depth for depth in depths if rng.random() >= ratios[depth]), len(proposals))
    weights = p[accepted]
    if accepted < len(proposals):
        surplus = (weights - q[accepted]).clamp_min(0)
        weights = torch.where(surplus.any(), surplus, weights)
    return accepted, int(draw(weights, rng.random()))

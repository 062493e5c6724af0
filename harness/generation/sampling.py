"""Token sampling. Random numbers come from the host, so a seed gives the same ones on any device and in any batch."""

import numpy as np
import torch
from torch import Tensor


def softmax_at(logits: Tensor, temperature: float) -> Tensor:
    logits = logits.float()
    return ((logits - logits.amax(-1, keepdim=True)) / temperature).softmax(-1)


def draw(weights: Tensor, uniform: Tensor | float) -> Tensor:
    """Sample by inverting the CDF of the unnormalised `weights` [..., vocabulary] at `uniform` [..., 1]."""
    cumulative = weights.cumsum(-1)
    total = cumulative[..., -1:]
    # In (0, total], so the chosen index is in range and has a non-zero weight.
    point = ((1 - uniform) * total).clamp_min(torch.finfo(total.dtype).tiny)
    return torch.searchsorted(cumulative, point).squeeze(-1)


def most_likely(logits: Tensor) -> Tensor:
    return logits.max(-1).indices  # on a CPU, over twice as fast as argmax


def choose(logits: Tensor, temperature: float, uniform: Tensor | float) -> Tensor:
    return draw(softmax_at(logits, temperature), uniform) if temperature else most_likely(logits)


def accept_greedy(proposals: list[int], logits: Tensor) -> tuple[int, int]:
    """The number of accepted proposals, and the target's next token. `logits` is [proposals + 1, vocabulary]."""
    best = most_likely(logits).tolist()
    accepted = next((depth for depth, token in enumerate(proposals) if token != best[depth]), len(proposals))
    return accepted, best[accepted]


def accept_sampled(proposals: list[int], p: Tensor, q: Tensor, rng: np.random.Generator) -> tuple[int, int]:
    """Like `accept_greedy`, by rejection sampling: proposals drawn from probs `q` give tokens distributed as `p`."""
    depths = list(range(len(proposals)))
    ratios = (p[depths, proposals] / q[depths, proposals]).tolist()
    accepted = next((depth for depth in depths if rng.random() >= ratios[depth]), len(proposals))
    weights = p[accepted]
    if accepted < len(proposals):
        residual = (weights - q[accepted]).clamp_min(0)
        weights = torch.where(residual.any(), residual, weights)
    return accepted, int(draw(weights, rng.random()))

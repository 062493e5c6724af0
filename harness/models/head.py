"""A language model's output layer, in a form that can be applied to a few positions at a time."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

_CAP_KEY = re.compile(r"((final|output)_)?logits?_soft_?cap(ping)?")


class OutputHead(NamedTuple):
    """logits = cap * tanh((hidden @ weight.T + bias) / cap). A model's logit scale is already in `hidden`."""

    weight: Tensor  # [vocabulary, hidden]
    bias: Tensor | None = None
    cap: float | None = None

    def logits(self, hidden: Tensor) -> Tensor:
        products = torch.nn.functional.linear(hidden, self.weight, self.bias)
        return products if self.cap is None else self.cap * torch.tanh(products / self.cap)

    def finish_(self, products: Tensor) -> Tensor:
        """Turns hidden @ weight.T into logits, in place and for code that forms its own gradients."""
        if self.bias is not None:
            products += self.bias.detach()
        return products if self.cap is None else products.div_(self.cap).tanh_().mul_(self.cap)


def logit_cap(config: Any) -> float | None:
    """As the config states it. The start-up probe compares it with what the model does."""
    return next((value for key, value in config.to_dict().items() if value and _CAP_KEY.fullmatch(key)), None)


def cap_slope(logits: Tensor, cap: float) -> Tensor:
    """The derivative of the cap, given its result."""
    return 1 - (logits / cap).square()

"""Optimisers that a user might write, some with planted faults."""

from typing import Literal

import torch


class Normalized(torch.optim.Optimizer):
    """Its update needs whole tensors, and its state is of every kind."""

    def __init__(
        self,
        params,
        lr: float,
        momentum: float = 0.5,
        fault: Literal["none", "attribute", "own_rate", "global_norm", "object"] = "none",
    ):
        super().__init__(params, {"lr": lr, "momentum": momentum, "calls": 0})
        self.fault, self.calls = fault, 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["calls"] += 1
            calls = self.calls if self.fault == "attribute" else group["calls"]
            rate = self.defaults["lr"] if self.fault == "own_rate" else group["lr"]
            for weight in group["params"]:
                state = self.state[weight]
                state["count"] = state.get("count", 0) + 1
                state["norms"] = [*state.get("norms", [])[-1:], weight.grad.norm()]
                state["mean"] = group["momentum"] * state.get("mean", 0) + weight.grad
                state |= {"helper": range(2)} if self.fault == "object" else {}
                norm = sum(each.grad.norm() for each in group["params"]) if self.fault == "global_norm" else 0
                weight.sub_(rate * state["mean"] / (norm + sum(state["norms"]) + 1 / calls + 1 / state["count"]))

"""torch's Muon for stacks of matrices, such as a mixture's experts."""

from typing import Any

import torch

from harness.distributed.tensors import local_part


class StackedMuon(torch.optim.Optimizer):
    """Each matrix of a stack is updated by itself. FSDP cuts the first axis, so a shard holds whole matrices."""

    def __init__(self, groups: list[dict[str, Any]], **settings: Any) -> None:
        super().__init__(groups, settings)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for stack in (each for each in group["params"] if each.grad is not None):
                if not self.state[stack]:
                    self.state[stack]["momentum_buffer"] = torch.zeros_like(stack)
                if not (matrices := list(local_part(stack).detach())):
                    continue
                muon = torch.optim.Muon(matrices, **{key: group[key] for key in self.defaults})
                gradients, momenta = local_part(stack.grad), local_part(self.state[stack]["momentum_buffer"])
                for matrix, gradient, momentum in zip(matrices, gradients, momenta, strict=True):
                    matrix.grad, muon.state[matrix]["momentum_buffer"] = gradient, momentum
                muon.step()

"""torch's Muon, on CPUs without bfloat16 too, and for stacks of matrices, such as a mixture's experts."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from harness.distributed.tensors import local_part


class _Float32Products(TorchFunctionMode):
    """Computes a product of bfloat16 matrices in float32 and rounds it, as bfloat16 hardware does."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func in (torch.addmm, torch.Tensor.matmul):
            return func(*(each.float() for each in args), **kwargs or {}).to(args[0].dtype)
        return func(*args, **kwargs or {})


class Muon(torch.optim.Muon):
    """torch orthogonalises in bfloat16, which takes many times longer than float32 on a CPU that lacks it."""

    def step(self) -> None:  # type: ignore[override]
        has_bf16 = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))  # the last on Arm
        is_emulated = self.param_groups[0]["params"][0].is_cpu and not has_bf16
        with _Float32Products() if is_emulated else nullcontext():
            super().step()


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
                muon = Muon(matrices, **{key: group[key] for key in self.defaults})
                gradients, momenta = local_part(stack.grad), local_part(self.state[stack]["momentum_buffer"])
                for matrix, gradient, momentum in zip(matrices, gradients, momenta, strict=True):
                    matrix.grad, muon.state[matrix]["momentum_buffer"] = gradient, momentum
                muon.step()

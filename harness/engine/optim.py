"""AdamW with its schedule and gradient clipping."""

import math

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from harness.distributed.device import kind_of
from harness.distributed.tensors import full_tensor
from harness.engine.config import OptimConfig, in_steps
from harness.engine.loss import AnyLoss, Step


def cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def learning_rate(config: OptimConfig, step: int, total: int) -> float:
    """The rate of `step`, counted from 1. Unless asked, neither the first step nor the last has a rate of 0."""
    warmup = in_steps(config.warmup, total)
    if step <= warmup:
        if config.warmup_from_zero and warmup > 1:
            return config.lr * (step - 1) / (warmup - 1)
        return config.lr * step / warmup
    done = (step - 1 - warmup) / (total - warmup)
    left = {"cosine": cosine(1, 0, done), "linear": 1 - done, "constant": 1.0}[config.schedule]
    end = min(config.lr, max(config.lr * config.final_lr_share, config.min_lr))
    return end + (config.lr - end) * left


def weight_decay(config: OptimConfig, step: int, total: int) -> float:
    if config.final_weight_decay is None:
        return config.weight_decay
    return cosine(config.weight_decay, config.final_weight_decay, (step - 1) / total)


class Optimizer:
    """Build it after the loss is wrapped, since FSDP replaces the parameters."""

    def __init__(self, loss: AnyLoss, config: OptimConfig, device: torch.device) -> None:
        self.config = config
        self._groups = [group for group in loss.parameter_groups() if group.parameters]
        self._clipping_groups = loss.clipping_groups()
        self.adamw = torch.optim.AdamW(
            [{"params": group.parameters} for group in self._groups],
            betas=(config.betas[0], config.betas[1]),
            eps=config.eps,
            fused=kind_of(device) in ("cpu", "cuda") or None,
        )

    def clip(self) -> Tensor:
        """Clip each group, and return the total gradient norm before clipping."""
        norms = [_gradient_norm(parameters) for parameters in self._clipping_groups]
        if self.config.clip is not None:
            for parameters, norm in zip(self._clipping_groups, norms, strict=True):
                clip_grads_with_norm_(parameters, self.config.clip, norm)
        return torch.linalg.vector_norm(torch.stack(norms))

    def rate(self, step: Step) -> float:
        return learning_rate(self.config, step.number, step.total)

    def step(self, step: Step) -> None:
        rate, decay = self.rate(step), weight_decay(self.config, step.number, step.total)
        for group, settings in zip(self._groups, self.adamw.param_groups, strict=True):
            settings["lr"] = rate * group.lr_scale(step)
            settings["weight_decay"] = decay * group.decay_scale(step)
        self.adamw.step()

    def zero_grad(self, *, free: bool = True) -> None:
        self.adamw.zero_grad(set_to_none=free)


def _gradient_norm(parameters: list[nn.Parameter]) -> Tensor:
    return full_tensor(get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None]))

"""The optimiser, with its schedule and gradient clipping."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from harness.distributed.device import kind_of
from harness.distributed.launcher import prints_for_its_node
from harness.distributed.tensors import full_tensor
from harness.engine.config import MuonConfig, OptimConfig, PluginOptim, in_steps
from harness.engine.loss import AnyLoss, ParameterGroup, Step
from harness.engine.muon import Muon, StackedMuon
from harness.engine.optim_probe import probe_optimizer
from harness.engine.updaters import OwnerUpdater, Updater
from harness.errors import UserError, listed

log = logging.getLogger(__name__)

_MUON_KEYS = ("lr", "weight_decay", "momentum", "nesterov", "ns_steps", "adjust_lr_fn")
# These update each element by itself, so they can run on shards. A subclass may not.
_ELEMENTWISE = tuple(
    getattr(torch.optim, name)
    for name in ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta")
)


def cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def learning_rate(config: OptimConfig, step: int, total: int) -> float:
    """The rate of `step`, counted from 1. Unless asked, neither the first step nor the last has a rate of 0."""
    warmup = in_steps(config.warmup, total)
    if step <= warmup:
        if config.warmup_from_zero and warmup > 1:
            return config.lr * (step - 1) / (warmup - 1)
        return config.lr * step / warmup
    start = config.decay_start(total)
    if step <= start:
        return config.lr
    done = (step - 1 - start) / (total - start)
    left = {"cosine": cosine(1, 0, done), "linear": 1 - done, "wsd": 1 - done, "constant": 1.0}[config.schedule]
    end = min(config.lr, max(config.lr * config.final_lr_share, config.min_lr))
    return end + (config.lr - end) * left


def weight_decay(config: OptimConfig, step: int, total: int) -> float:
    if config.final_weight_decay is None:
        return config.weight_decay
    return cosine(config.weight_decay, config.final_weight_decay, (step - 1) / total)


class Optimizer:
    """Build it after the loss is wrapped, since FSDP replaces the parameters. Every rank calls every method."""

    def __init__(self, loss: AnyLoss, config: OptimConfig, device: torch.device) -> None:
        self.config = config
        self.before_step: list[Callable[[], None]] = []
        self.updaters = list(_updaters(loss, config, device))
        self._clipping_groups = loss.clipping_groups()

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
        for hook in self.before_step:
            hook()
        for updater in self.updaters:
            updater.step(
                lambda group: {"lr": rate * group.lr_scale(step), "weight_decay": decay * group.decay_scale(step)}
            )

    def zero_grad(self, *, free: bool = True) -> None:
        parameters = [each for updater in self.updaters for each in updater.parameters if each.grad is not None]
        if free:
            for parameter in parameters:
                parameter.grad = None
        elif gradients := [each.grad for each in parameters if each.grad is not None]:
            torch._foreach_zero_(gradients)


def state_bytes(config: OptimConfig, device: torch.device, *, sharded: bool) -> tuple[int, int]:
    """The least and the most that the optimiser keeps for a trained parameter. Refuses one that cannot be used."""
    if isinstance(config, PluginOptim):
        measured = probe_optimizer(config, device, sharded=sharded)
        return measured, measured
    return 4 if isinstance(config, MuonConfig) else 8, 8


def _updaters(loss: AnyLoss, config: OptimConfig, device: torch.device) -> Iterator[Updater]:
    groups = [group for group in loss.parameter_groups() if group.parameters]
    is_sharded = any(hasattr(each, "device_mesh") for group in groups for each in group.parameters)

    def only(wanted: Callable[[nn.Parameter], bool]) -> list[ParameterGroup]:
        parts = (replace(group, parameters=list(filter(wanted, group.parameters))) for group in groups)
        return [part for part in parts if part.parameters]

    if isinstance(config, PluginOptim):
        needs_whole = is_sharded and config.call.target not in _ELEMENTWISE
        yield (OwnerUpdater if needs_whole else Updater)("optimizer", config.build, groups)
        return
    hidden: set[nn.Parameter] = set()
    if isinstance(config, MuonConfig):
        hidden = set(loss.hidden_matrices())
        _log_split(loss, hidden)
        settings = {key: getattr(config, key) for key in _MUON_KEYS}
        if matrices := only(lambda each: each in hidden and each.ndim == 2):
            kind = partial(OwnerUpdater, by_rounds=True) if is_sharded else Updater
            yield kind("muon", partial(Muon, **settings), matrices)
        if stacks := only(lambda each: each in hidden and each.ndim == 3):
            yield Updater("muon", partial(StackedMuon, **settings), stacks)
    if rest := only(lambda each: each not in hidden):
        fused = kind_of(device) in ("cpu", "cuda") or None
        yield Updater("adamw", partial(torch.optim.AdamW, **config.betas_and_eps(), fused=fused), rest)


def _log_split(loss: AnyLoss, hidden: set[nn.Parameter]) -> None:
    trained = {name: each for name, each in loss.named_parameters() if each.requires_grad}
    if wrong := [name for name, each in trained.items() if each in hidden and each.ndim not in (2, 3)]:
        raise UserError(f"The loss's hidden_matrices() gives {listed(wrong)}. Give only matrices, or stacks of them.")
    others = [name for name, each in trained.items() if each not in hidden and each.ndim > 1]
    log.info("Muon updates %d parameters. AdamW updates all vectors, and: %s.", len(hidden), ", ".join(others))
    if not hidden and prints_for_its_node():
        log.warning("optim=muon finds no hidden matrix, so AdamW updates everything. Override Loss.hidden_matrices.")


def _gradient_norm(parameters: list[nn.Parameter]) -> Tensor:
    return full_tensor(get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None]))

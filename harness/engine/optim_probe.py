"""Tries a user's optimiser on small tensors, to refuse one that could not be scheduled, resumed or sharded."""

import pickle
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from harness.distributed.device import probe_tensors
from harness.engine.config import PluginOptim
from harness.engine.loss import ParameterGroup
from harness.engine.updaters import Updater
from harness.errors import UserError

_SHAPES = ((128, 128), (16, 8), (8,))
_RATES = (0.01, 0.02, 0.03, 0.04, 0.05, 0.06)


def probe_optimizer(config: PluginOptim, device: torch.device, *, sharded: bool) -> int:
    """Returns the bytes of state for each element of a matrix, rounded down."""
    run, named, everything = partial(_ProbeRun, config, device), config.named, range(len(_SHAPES))
    try:
        whole = run(everything).train(_RATES)
        unscheduled = run(everything).train(_RATES[:1] * len(_RATES))
        resumed = run(everything).restore(run(everything).train(_RATES[:3])).train(_RATES[3:])
        apart = [run([number]).train(_RATES).weights[0] for number in everything] if sharded else whole.weights
    except UserError:
        raise
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{named} has objects in its state, which a checkpoint cannot hold. Keep only tensors, numbers, lists and "
            "dicts there."
        ) from error
    except Exception as error:  # of the user's code, or of torch's checks of its arguments
        hint = "Use optim=muon" if config.call.target is torch.optim.Muon else "Check its keys, or name another"
        cause = f"{type(error).__name__}: {str(error).rstrip('.')}"
        raise UserError(f"{named} fails on two small matrices and a vector, with {cause}. {hint}.") from error
    if not _are_equal(whole.weights, resumed.weights):
        raise UserError(
            f"{named} cannot be resumed exactly. Keep all its state in `self.state` or `self.param_groups`, and draw "
            "from no global random generator."
        )
    if _are_equal(whole.weights, unscheduled.weights):
        raise UserError(f"{named} would ignore optim.schedule. It must read each group's `lr` in every step.")
    if not _are_equal(whole.weights, apart):
        raise UserError(
            f"With {named} a parameter's update depends on the other parameters, which FSDP keeps on other ranks. "
            "Use parallel=ddp."
        )
    return sum(tensor.nbytes for tensor in whole.updater.state(whole.weights[0]).values()) // whole.weights[0].numel()


class _ProbeRun:
    def __init__(self, config: PluginOptim, device: torch.device, chosen: Sequence[int]) -> None:
        values = probe_tensors(_SHAPES * 2, device, torch.float32)
        self.weights = [nn.Parameter(values[number]) for number in chosen]
        self._targets = [values[len(_SHAPES) + number] for number in chosen]
        self.updater = Updater("probe", config.build, [ParameterGroup(self.weights)])

    def train(self, rates: Sequence[float]) -> "_ProbeRun":
        for rate in rates:
            for weight, target in zip(self.weights, self._targets, strict=True):
                weight.grad = weight.detach() - target
            self.updater.step(lambda _: {"lr": rate})  # noqa: B023
        return self

    @torch.no_grad()
    def restore(self, other: "_ProbeRun") -> "_ProbeRun":
        for weight, saved in zip(self.weights, other.weights, strict=True):
            weight.copy_(saved)
            self.updater.set_state(weight, other.updater.state(saved))
        return self


def _are_equal(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    return all(map(torch.equal, ours, theirs))

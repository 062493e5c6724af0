"""Runs one torch optimiser on some of a loss's parameters, sharded or not, and names its state for checkpoints."""

import copy
import io
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from harness.distributed.owners import OwnerRound, owner_rounds
from harness.engine.loss import ParameterGroup

BuildOptimizer = Callable[[list[dict[str, Any]]], torch.optim.Optimizer]  # from torch's parameter groups
Scheduled = Callable[[ParameterGroup], Mapping[str, float]]  # a group's `lr` and `weight_decay` in this step

_OTHER_STATE = "_other"  # all that is not a tensor directly in a parameter's state, as the bytes of `torch.save`
_NOT_STATE = ("params", "lr", "weight_decay")


class Updater:
    """The optimiser sees the parameters themselves. If they are sharded, its update must be right on any rows."""

    def __init__(self, name: str, build: BuildOptimizer, groups: Sequence[ParameterGroup]) -> None:
        self.name = name  # the start of its keys in a checkpoint
        self.parameters = [parameter for group in groups for parameter in group.parameters]
        # The tensor that the optimiser sees for each parameter whose state this rank holds.
        self.held = self._hold()
        own = [(group, [self.held[each] for each in group.parameters if each in self.held]) for group in groups]
        self._groups = [group for group, tensors in own if tensors]
        self.optimizer = build([{"params": tensors} for _, tensors in own if tensors]) if self.held else None
        self._group_of = {
            tensor: number for number, group in enumerate(self._torch_groups) for tensor in group["params"]
        }
        self._configured = [copy.deepcopy(_settings(group)) for group in self._torch_groups]

    @property
    def _torch_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups if self.optimizer else []

    def _hold(self) -> dict[nn.Parameter, nn.Parameter]:
        return {parameter: parameter for parameter in self.parameters}

    def step(self, scheduled: Scheduled) -> None:
        for group, settings in zip(self._groups, self._torch_groups, strict=True):
            settings.update(scheduled(group))
        self._update()

    def _update(self) -> None:
        if self.optimizer:
            self.optimizer.step()

    def state(self, parameter: nn.Parameter) -> dict[str, Tensor]:
        """The live tensors of one of `held`. Each includes what the optimiser keeps for its group, or for all."""
        assert self.optimizer is not None
        own, number = self.optimizer.state.get(self.held[parameter], {}), self._group_of[self.held[parameter]]
        tensors = {key: value for key, value in own.items() if isinstance(value, Tensor)}
        group = self._torch_groups[number]
        configured = self._configured[number]  # left out, so that a resume can change them
        other = (
            {key: value for key, value in own.items() if key not in tensors},
            {key: value for key, value in _settings(group).items() if not _is_same(value, configured.get(key, ...))},
            {key: value for key, value in self.optimizer.state.items() if isinstance(key, str)},
        )
        if any(other):
            torch.save(other, packed := io.BytesIO())
            tensors[_OTHER_STATE] = torch.frombuffer(bytearray(packed.getvalue()), dtype=torch.uint8)
        return tensors

    def empty_state(self, parameter: nn.Parameter, key: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """Room for one tensor of `state`, on the device that torch's `load_state_dict` would choose."""
        group = self._torch_groups[self._group_of[self.held[parameter]]]
        if key == _OTHER_STATE or (key == "step" and not (group.get("fused") or group.get("capturable"))):
            return torch.empty(shape, dtype=dtype)
        if shape == parameter.shape and self.held[parameter] is parameter:
            return torch.empty_like(parameter, dtype=dtype)
        return torch.empty(shape, dtype=dtype, device=parameter.device)

    def set_state(self, parameter: nn.Parameter, tensors: Mapping[str, Tensor]) -> None:
        assert self.optimizer is not None
        state = {key: value for key, value in tensors.items() if key != _OTHER_STATE}
        if _OTHER_STATE in tensors:
            own, of_group, of_all = torch.load(
                io.BytesIO(tensors[_OTHER_STATE].numpy().tobytes()),
                map_location=parameter.device,
                weights_only=True,
            )
            state |= own
            self._torch_groups[self._group_of[self.held[parameter]]].update(of_group)
            self.optimizer.state.update(of_all)
        self.optimizer.state[self.held[parameter]] = state


class OwnerUpdater(Updater):
    """For sharded parameters whose update needs the whole tensor. Each is updated by one rank, which has its state.

    With `by_rounds`, a rank holds one whole parameter at a time, and the optimiser's `step` is called for each.
    """

    def __init__(
        self, name: str, build: BuildOptimizer, groups: Sequence[ParameterGroup], *, by_rounds: bool = False
    ) -> None:
        rounds = owner_rounds([parameter for group in groups for parameter in group.parameters])
        with torch.no_grad():  # a constructor may read the weights
            self._wholes = {each: nn.Parameter(each.gather(each.parameters)) for each in rounds}
        self._passes = [[each] for each in rounds] if by_rounds else [rounds]
        super().__init__(name, build, groups)
        self._free(rounds)

    def _hold(self) -> dict[nn.Parameter, nn.Parameter]:
        return {each.own: whole for each, whole in self._wholes.items() if each.own is not None}

    @torch.no_grad()
    def _update(self) -> None:
        for rounds in self._passes:
            for each in rounds:
                gradients = [torch.zeros_like(one) if one.grad is None else one.grad for one in each.parameters]
                whole, gradient = self._wholes[each], each.gather(gradients)
                whole.data = each.gather(each.parameters)
                whole.grad = gradient if each.own is not None and each.own.grad is not None else None
            super()._update()
            for each in rounds:
                each.scatter(self._wholes[each])
            self._free(rounds)

    def _free(self, rounds: Collection[OwnerRound]) -> None:
        for whole in map(self._wholes.__getitem__, rounds):
            whole.grad, whole.data = None, whole.new_empty(0)


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _NOT_STATE}


def _is_same(value: Any, configured: Any) -> bool:
    if isinstance(value, list | tuple) and isinstance(configured, list | tuple):
        return len(value) == len(configured) and all(map(_is_same, value, configured))
    is_plain = isinstance(value, int | float | str | None)
    return value == configured if is_plain else type(value) is type(configured) and not isinstance(value, Tensor | dict)

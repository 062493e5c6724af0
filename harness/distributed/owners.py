"""Gives each of FSDP's parameters an owner among its shards' ranks, for an update that needs the whole tensor."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from harness.distributed.tensors import WeightShard, local_part
from harness.trace import scope


class OwnerRound:
    """At most one parameter for each rank, so that one all-to-all brings each to its owner. All ranks call alike."""

    def __init__(self, parameters: Sequence[Any]) -> None:
        mesh = parameters[0].device_mesh
        self.parameters, self._group = list(parameters), mesh.get_group(mesh.ndim - 1)
        rank, ranks = self._group.rank(), self._group.size()
        self.own: nn.Parameter | None = parameters[rank] if rank < len(parameters) else None
        self._shard_sizes = [local_part(each).numel() for each in parameters] + [0] * (ranks - len(parameters))
        self._own_shape = (0,) if self.own is None else tuple(self.own.shape)
        rows = (WeightShard(number, ranks).rows(self._own_shape[0]) for number in range(ranks))
        self._own_sizes = [(each.stop - each.start) * math.prod(self._own_shape[1:]) for each in rows]

    def gather(self, sharded: Sequence[Tensor]) -> Tensor:
        """Given a tensor like each parameter, returns the whole of the one that this rank owns, or an empty one."""
        shards = torch.cat([local_part(each).flatten() for each in sharded])
        return self._exchange(shards, self._shard_sizes, self._own_sizes).view(self._own_shape)

    def scatter(self, whole: Tensor) -> None:
        """Sets every parameter to its owner's `whole`."""
        shards = self._exchange(whole.flatten(), self._own_sizes, self._shard_sizes).split(self._shard_sizes)
        for parameter, shard in zip(self.parameters, shards, strict=False):
            local_part(parameter).copy_(shard.view_as(local_part(parameter)))

    def _exchange(self, sent: Tensor, sent_sizes: list[int], received_sizes: list[int]) -> Tensor:
        received = sent.new_empty(sum(received_sizes))
        with scope("wait"):
            dist.all_to_all_single(received, sent, received_sizes, sent_sizes, group=self._group)
        return received


def owner_rounds(parameters: Sequence[Any]) -> list[OwnerRound]:
    """A round holds parameters of one dtype and of like size, so that the owners have equal work."""
    ranks, rounds = parameters[0].device_mesh.shape[-1], []
    for dtype in dict.fromkeys(each.dtype for each in parameters):
        ordered = sorted((each for each in parameters if each.dtype == dtype), key=lambda each: -each.numel())
        rounds += [OwnerRound(ordered[start : start + ranks]) for start in range(0, len(ordered), ranks)]
    return rounds

"""This rank, its device, and the collectives that the harness uses. One process is a world of size 1."""

import logging
import re
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from harness.distributed.channel import Channel
from harness.distributed.launcher import LAUNCHER
from harness.trace import scope

T = TypeVar("T")
log = logging.getLogger(__name__)

DP = "dp"  # the mesh axis along which data is dealt
SIDE_GROUP = "background"
_FAILURE = "failure"
_REMINDER_SECONDS = 60.0
_UNUSED_TAG = 2**20
_NO_TIMEOUT = timedelta(days=365)
_BROKEN_COLLECTIVE = re.compile(
    r"Connection (closed|reset) by peer|Timed out waiting|Broken pipe|pair closure|connectFullMesh"
)


def is_broken_collective(error: BaseException) -> bool:
    """Whether `error` only follows from a peer that has failed or died."""
    return isinstance(error, RuntimeError) and _BROKEN_COLLECTIVE.search(str(error)) is not None


@dataclass
class World:
    """`sum`, `max`, `any` and `gather` span the data-parallel axis, so a loss counts each example once on any mesh.

    `gather_all`, `broadcast`, `announce` and `barrier` span every rank. Time in any of them is traced as `wait`.
    """

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    host_group: dist.ProcessGroup | None = None  # gloo, over all ranks; None where the default group is gloo already
    store: dist.Store = field(default_factory=dist.HashStore)  # private to this job; `channel` never blocks on it
    timeout: timedelta | None = None  # of a collective
    mesh: DeviceMesh | None = None  # None means that all ranks are data-parallel
    _dp_host_group: dist.ProcessGroup | None = None  # if the mesh has further axes
    _barrier_group: dist.ProcessGroup | None = None  # without a timeout
    _barriers: int = 0
    _side_groups: list[dist.ProcessGroup] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.channel = Channel(self.store)

    @classmethod
    def on_mesh(cls, mesh: DeviceMesh, device: torch.device, store: dist.Store, timeout: timedelta) -> Self:
        """Every rank must call it, since it creates process groups."""
        world = cls(dist.get_rank(), mesh.size(), device, store=store, timeout=timeout, mesh=mesh)
        if device.type != "cpu":
            world.host_group = dist.new_group(backend="gloo", timeout=timeout)
        if world.dp_size < world.size:
            world._dp_host_group, _ = dist.new_subgroups_by_enumeration(
                _along_dp(mesh).tolist(), timeout, backend="gloo"
            )
        world._barrier_group = world.side_group()
        world._barrier_group.set_timeout(_NO_TIMEOUT)
        return world

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @cached_property
    def dp_group(self) -> dist.ProcessGroup | None:
        return None if self.mesh is None else self.mesh.get_group(DP)

    @property
    def dp_rank(self) -> int:
        """Which share of a step's examples this rank gets."""
        return self.rank if self.dp_group is None else self.dp_group.rank()

    @property
    def dp_size(self) -> int:
        return self.size if self.dp_group is None else self.dp_group.size()

    def sum(self, tensor: Tensor) -> Tensor:
        """In place. A CPU tensor travels over gloo and never waits for the device."""
        return self._all_reduce(tensor, dist.ReduceOp.SUM)

    def max(self, tensor: Tensor) -> Tensor:
        return self._all_reduce(tensor, dist.ReduceOp.MAX)

    def any(self, flag: bool) -> bool:
        """On the host, so that nothing waits for the device."""
        return bool(self.max(torch.tensor(int(flag), device="cpu")))

    def gather(self, value: T) -> list[T]:
        """Each data-parallel rank's `value`, in order of `dp_rank`."""
        return _all_gather_object(value, self.dp_size, self._dp_host_group or self.host_group)

    def gather_all(self, value: T) -> list[T]:
        """Each rank's `value`, in order of `rank`."""
        return _all_gather_object(value, self.size, self.host_group)

    def broadcast(self, value: T) -> T:
        """Rank 0's `value`, once all ranks have called."""
        return self.gather_all(value)[0]

    def announce(self, value: T | None) -> T | None:
        """Rank 0's `value`, like `broadcast`. If that is false, rank 0 only sends a flag, and waits for no answer."""
        flag = torch.tensor(int(self.is_main and bool(value)), device="cpu")
        if self.size > 1:
            with scope("wait"):
                dist.broadcast(flag, 0, group=self.host_group)
        return self.broadcast(value) if flag else None

    def barrier(self, task: str) -> None:
        """Wait for all ranks after work of unknown length, such as a download.

        It has no timeout, so it names the late ranks once a minute, and it raises as soon as any rank fails or dies.
        """
        self._barriers += 1
        key, has_posted = f"barrier{self._barriers}", False
        with scope("wait"):
            if self.size == 1:
                return
            group = self._barrier_group or self.host_group
            arrival: Any = dist.all_reduce(torch.zeros(1, device="cpu"), group=group, async_op=True)
            pause, reminded = 0.0001, time.monotonic()
            while not arrival.is_completed():  # polled, so that signals are handled
                waited = time.monotonic() - reminded
                if waited > _REMINDER_SECONDS / 2 and not has_posted:
                    self.channel.post(f"{key}-{self.rank}", has_posted := True)
                if waited > _REMINDER_SECONDS:
                    self._log_late_ranks(key, task)
                    reminded = time.monotonic()
                time.sleep(pause := min(2 * pause, 0.05))
            arrival.wait()

    def side_group(self) -> dist.ProcessGroup:
        """A new gloo group, for collectives that must not interleave with the loop's, such as another thread's."""
        group: Any = LAUNCHER.wait_for(
            lambda: dist.new_group(backend="gloo", timeout=self.timeout, group_desc=SIDE_GROUP)
        )
        self._side_groups.append(group)
        return group

    def shard_mesh(self, shard_size: int | None) -> DeviceMesh:
        """The data-parallel ranks for FSDP, or as [replica, shard] in groups of `shard_size`. Every rank must call."""
        assert self.mesh is not None
        if shard_size in (None, self.dp_size):
            return self.mesh[DP]
        # [other axes, replica, shard]. Not `init_device_mesh`, whose groups would lack our timeout.
        grid = _along_dp(self.mesh).unflatten(1, (-1, shard_size))

        def own_group(ranks: Tensor) -> dist.ProcessGroup:
            return dist.new_subgroups_by_enumeration(ranks.flatten(0, 1).tolist(), self.timeout)[0]

        groups = LAUNCHER.wait_for(lambda: [own_group(grid.transpose(1, 2)), own_group(grid)])
        self._side_groups += groups if self.device.type == "cpu" else []
        own = next(ranks for ranks in grid if self.rank in ranks)
        return DeviceMesh.from_group(groups, self.device.type, own, mesh_dim_names=("replica", "shard"))

    def announce_failure(self, description: str) -> bool:
        """Tell the other ranks that this one failed. True if it is the first, whose error is the cause."""
        return self.channel.post_first(_FAILURE, f"rank {self.rank}: {description}")

    def first_failure(self) -> str | None:
        return self.channel.read(_FAILURE)

    def close_connections(self) -> None:
        """After a failure, unblock the peers that wait for this rank in a gloo collective.

        Destroying a group does not close its connections while anything still refers to it. A receive that times
        out does, so this waits for a message that nobody sends.
        """
        for group in {self.host_group, self._dp_host_group or self.host_group, *self._side_groups}:
            if self.size > 1 and (size := dist.get_world_size(group)) > 1:
                with suppress(RuntimeError):  # the timeout, or a connection that a peer closed first
                    peer = (dist.get_rank(group) + 1) % size
                    receive: Any = dist.irecv(torch.zeros(1), group=group, group_src=peer, tag=_UNUSED_TAG)
                    receive.wait(timedelta(milliseconds=1))

    # The names of version 0.1.
    meet = barrier
    hang_up = close_connections

    def _all_reduce(self, tensor: Tensor, operation: Any) -> Tensor:
        if self.dp_size > 1:
            group = (self._dp_host_group or self.host_group) if tensor.is_cpu else self.dp_group
            with scope("wait"):
                dist.all_reduce(tensor, operation, group=group)
        return tensor

    def _log_late_ranks(self, key: str, task: str) -> None:
        if any(self.channel.read(f"{key}-{rank}") for rank in range(self.rank)):
            return  # only the lowest waiting rank logs
        late = [str(rank) for rank in range(self.size) if not self.channel.read(f"{key}-{rank}")]
        log.warning("Still waiting for rank %s to finish %s.", ", ".join(late), task)


def _along_dp(mesh: DeviceMesh) -> Tensor:
    """Its ranks, as [all other axes, data-parallel axis]."""
    return torch.atleast_2d(mesh.mesh.movedim((mesh.mesh_dim_names or ()).index(DP), -1)).flatten(0, -2)


def _all_gather_object(value: T, size: int, group: dist.ProcessGroup | None) -> list[T]:
    values = [value] * size
    if size > 1:
        with scope("wait"):
            dist.all_gather_object(values, value, group=group)
    return values

"""This rank, its device, and the few collectives that the harness uses. One process is a world of one."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from harness.trace import scope

T = TypeVar("T")
log = logging.getLogger(__name__)

SIDE_GROUP = "background"
_FAILURE = "failure"
_REMINDER_SECONDS = 60.0
_UNUSED_TAG = 2**20


class PeerFailedError(Exception):
    """Another rank failed, and reports the cause itself."""


@dataclass
class World:
    """Time spent in any of these collectives is traced as `wait`."""

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    host_group: dist.ProcessGroup | None = None  # gloo; None where the default group is gloo already
    store: dist.Store = field(default_factory=dist.HashStore)  # private to this job
    timeout: timedelta | None = None  # of a collective
    _meetings: int = 0
    _side_groups: list[dist.ProcessGroup] = field(default_factory=list)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum over ranks, in place. A CPU tensor travels over gloo and never waits for the device."""
        return self._all_reduce(tensor, dist.ReduceOp.SUM)

    def max(self, tensor: Tensor) -> Tensor:
        return self._all_reduce(tensor, dist.ReduceOp.MAX)

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with scope("wait"):
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def meet(self, task: str) -> None:
        """A barrier after work of unknown length, such as a download.

        It has no timeout, so it names the late ranks once a minute, and it ends as soon as any rank fails.
        """
        self._meetings += 1
        key = f"meeting/{self._meetings}"
        self.store.set(f"{key}/{self.rank}", "")
        arrived, pause, reminded = self.store.add(key, 1), 0.001, time.monotonic()
        with scope("wait"):
            while arrived < self.size:
                if failure := self.first_failure():
                    raise PeerFailedError(failure)
                if time.monotonic() - reminded > _REMINDER_SECONDS:
                    self._name_late_ranks(key, task)
                    reminded = time.monotonic()
                time.sleep(pause := min(2 * pause, 0.2))
                arrived = self.store.add(key, 0)

    def side_group(self) -> dist.ProcessGroup:
        """For the collectives of a background thread, which must not interleave with the loop's."""
        group: Any = dist.new_group(backend="gloo", timeout=self.timeout, group_desc=SIDE_GROUP)
        self._side_groups.append(group)
        return group

    def announce_failure(self, description: str) -> bool:
        """Tell the other ranks that this one failed. True if it is the first, whose error is the cause."""
        entry = f"rank {self.rank}: {description}"
        return self.store.compare_set(_FAILURE, "", entry).decode() == entry

    def hang_up(self) -> None:
        """Free the peers that wait for this rank in a gloo collective, after a failure.

        Destroying a group does not close its connections while anything still refers to it. A receive that times
        out does, so this waits for a message that nobody sends.
        """
        for group in [self.host_group, *self._side_groups] if self.size > 1 else []:
            with suppress(RuntimeError):  # the timeout, or a connection that a peer closed first
                peer = (self.rank + 1) % self.size
                receive: Any = dist.irecv(torch.zeros(1), peer, group=group, tag=_UNUSED_TAG)
                receive.wait(timedelta(milliseconds=1))

    def first_failure(self) -> str | None:
        return self.store.get(_FAILURE).decode() if self.store.check([_FAILURE]) else None

    def _all_reduce(self, tensor: Tensor, operation: Any) -> Tensor:
        if self.size > 1:
            with scope("wait"):
                dist.all_reduce(tensor, operation, group=self.host_group if tensor.is_cpu else None)
        return tensor

    def _name_late_ranks(self, key: str, task: str) -> None:
        if any(self.store.check([f"{key}/{rank}"]) for rank in range(self.rank)):
            return  # the lowest waiting rank speaks for all
        late = [str(rank) for rank in range(self.size) if not self.store.check([f"{key}/{rank}"])]
        log.warning("Still waiting for rank %s to finish %s.", ", ".join(late), task)

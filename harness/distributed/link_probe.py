"""Times a message in each direction between neighbouring ranks, over the backend that training uses."""

import time
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from harness.distributed.world import World
from harness.trace import scope

_HOST_BYTES, _DEVICE_BYTES = 2**20, 2**23
_REPEATS = 15  # on a busy host, five in a row can each lose a time slice
_TICK = 0.004  # seconds, of Linux's scheduler at 250 Hz


def partners(rank: int, hosts: Sequence[str]) -> list[int]:
    """A rank's neighbours in a ring, which crosses hosts if there are several.

    The order is that of a colouring of the ring's edges, so that blocking sends cannot wait for each other in a cycle.
    """
    size, machines = len(hosts), len(set(hosts))
    stride = size // machines if machines > 1 and size % machines == 0 else 1

    def colour(start: int) -> int:
        return 2 if start + stride >= size else start // stride % 2

    before = (rank - stride) % size
    edges = sorted([(colour(rank), (rank + stride) % size), (colour(before), before)])
    return list(dict.fromkeys(partner for _, partner in edges))


def probe_links(world: World, hosts: Sequence[str]) -> list[tuple[int, int, float]]:
    """Every rank must call it. Returns a sender, a receiver and the least seconds, for this rank's messages."""
    size = _HOST_BYTES if world.device.type == "cpu" else _DEVICE_BYTES
    message, reply = (torch.zeros(count, dtype=torch.uint8, device=world.device) for count in (size, 1))
    timed = []
    for partner in partners(world.rank, hosts):
        for sender in sorted((world.rank, partner)):
            if sender == world.rank:
                timed.append((sender, partner, _fastest(message, reply, partner)))
                continue
            for _ in range(_REPEATS):
                dist.recv(message, partner)
                dist.send(reply, partner)
    return timed


def _fastest(message: Tensor, reply: Tensor, partner: int) -> float:
    """Back to back on a busy host, each message can wait for the scheduler's next tick. Uneven pauses break that."""
    times = []
    for repeat in range(_REPEATS):
        time.sleep(_TICK * repeat / _REPEATS)
        times.append(_send(message, reply, partner))
    return min(times)


def _send(message: Tensor, reply: Tensor, partner: int) -> float:
    started = time.perf_counter()
    with scope("wait"):
        dist.send(message, partner)
        dist.recv(reply, partner)
        reply.item()  # a device's calls return before they are done
    return time.perf_counter() - started

"""How ranks find each other: one stamp per launch, and a process group of its own for each job."""

import gc
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import cache
from typing import cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from harness.distributed.launcher import LAUNCHER
from harness.distributed.world import DP, World
from harness.errors import UserError

BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}


@cache
def launch_stamp() -> dict[str, str]:
    """The launch's date and name. The first rank to arrive sets them; the suffix separates launches in one second."""
    stamp = f"{datetime.now():%Y-%m-%d %H%M%S}-{secrets.token_hex(2)}"
    if _size() > 1 or "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun's store keeps it through restarts
        stamp = LAUNCHER.wait_for(lambda: LAUNCHER.store().compare_set("stamp", "", stamp)).decode()
    return dict(zip(("date", "name"), stamp.split(), strict=True))


def device_type(choice: str) -> str:
    found = torch.accelerator.current_accelerator(check_available=True)
    available = found.type if found is not None and found.type in BACKENDS else "cpu"
    if choice not in ("auto", "cpu", available):
        raise UserError(f"train.device={choice} is not available here. Did you mean train.device={available}?")
    return available if choice == "auto" else choice


@contextmanager
def join_world(device_choice: str, timeout_seconds: float, job: int = 0) -> Iterator[World]:
    """Each job gets a new process group: after a failure, a reused one could mix up two jobs' collectives."""
    device, size = _set_device(device_choice), _size()
    if size == 1:
        yield World(device=device)
        gc.collect()
        return
    world = LAUNCHER.wait_for(lambda: _create_world(device, job, size, timedelta(seconds=timeout_seconds)))
    yield world  # an exception ends the process, and must not wait in a teardown that the peers never reach
    gc.collect()  # so that the next job of a sweep does not load its model beside this one's
    LAUNCHER.close_group(dist.destroy_process_group)


def _create_world(device: torch.device, job: int, size: int, timeout: timedelta) -> World:
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)  # each thread has its own
    rank = int(os.environ["RANK"])
    store = _fresh_store(job, rank, size, timeout)
    dist.init_process_group(
        BACKENDS[device.type], store=dist.PrefixStore("group", store), rank=rank, world_size=size, timeout=timeout
    )
    if device.type != "cpu":
        dist.all_reduce(torch.zeros(1, device=device))  # the first collective connects the devices, through the store
    # Not `init_device_mesh`, which may add a group that lacks our timeout.
    mesh = DeviceMesh.from_group(cast(dist.ProcessGroup, dist.group.WORLD), device.type, mesh_dim_names=(DP,))
    return World.on_mesh(mesh, device, store, timeout)


def _size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def _set_device(choice: str) -> torch.device:
    kind = device_type(choice)
    if kind == "cpu":
        return torch.device("cpu")
    ranks_here, count = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), torch.accelerator.device_count()
    if ranks_here > count:
        raise UserError(
            f"This node has {ranks_here} ranks but {count} {kind} devices. "
            f"Use --nproc-per-node {count}, or train.device=cpu."
        )
    index = int(os.environ.get("LOCAL_RANK", "0"))
    torch.accelerator.set_device_index(index)
    return torch.device(kind, index)


def _fresh_store(job: int, rank: int, size: int, timeout: timedelta) -> dist.Store:
    """A prefix that no earlier job or restart has used, since the launcher's store still holds their addresses.

    Each rank posts a nonce, and rank 0 answers under that nonce until the rank confirms. A stale nonce gets an
    answer that nobody reads. Restart counts would not do, as they differ between nodes.
    """
    store = dist.PrefixStore(f"job{job}", LAUNCHER.store())
    token = secrets.token_hex(8)
    if rank > 0:
        store.set(f"nonce/{rank}", token)
        store.wait([f"answer/{token}"], timeout)
        token = store.get(f"answer/{token}").decode()
        store.set(f"{token}/confirmed/{rank}", "")
        return dist.PrefixStore(token, store)

    absent, deadline = list(range(1, size)), time.monotonic() + timeout.total_seconds()
    while absent := [peer for peer in absent if not store.check([f"{token}/confirmed/{peer}"])]:
        if time.monotonic() > deadline:
            raise UserError(f"Ranks {absent} did not join within train.timeout={timeout.total_seconds():g} seconds.")
        for peer in absent:
            if store.check([f"nonce/{peer}"]):
                store.set(f"answer/{store.get(f'nonce/{peer}').decode()}", token)
        time.sleep(0.01)
    return dist.PrefixStore(token, store)

"""How ranks find each other: one stamp per launch, and a process group of its own for each job."""

import gc
import logging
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

from harness.distributed.launcher import LAUNCHER, prints_for_its_node
from harness.distributed.world import DP, World
from harness.errors import UserError, plural

BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
log = logging.getLogger(__name__)


@cache
def launch_stamp() -> dict[str, str]:
    """The launch's date and name. The first rank to arrive sets them; the suffix separates launches in one second."""
    stamp = f"{datetime.now():%Y-%m-%d %H%M%S}-{secrets.token_hex(2)}"
    if _size() > 1 or "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun's store keeps it through restarts
        stamp = LAUNCHER.wait_for(lambda: LAUNCHER.store().compare_set("stamp", "", stamp)).decode()
    return dict(zip(("date", "name"), stamp.split(), strict=True))


def device_type(choice: str, *, warns: bool = True) -> str:
    """Every command that computes calls it first, so it also switches off cuDNN's attention.

    With `warns`, one rank per node says why `auto` falls back to the CPU on a machine that has accelerators.
    """
    found = torch.accelerator.current_accelerator(check_available=True)
    available = found.type if found is not None and found.type in BACKENDS else "cpu"
    problem = _driver_problem() if available == "cpu" and choice != "cpu" else None
    if choice not in ("auto", "cpu", available):
        advice = problem or f"Did you mean train.device={available}?"
        raise UserError(f"train.device={choice} is not available here. {advice}")
    if problem and warns and prints_for_its_node():
        _warn_once(f"Running on the CPU. {problem}")
    # cuDNN's attention builds a plan for each new shape, which takes about a second, and our shapes keep changing.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return available if choice == "auto" else choice


def _driver_problem() -> str | None:
    """Why torch cannot use the devices that it sees. CUDA's are counted through NVML, which any driver answers."""
    built_for = torch.accelerator.current_accelerator(check_available=False)
    if built_for is None or built_for.type not in BACKENDS or not (count := torch.accelerator.device_count()):
        return None
    try:
        torch.get_device_module(built_for.type).init()
    except RuntimeError as error:
        devices, cause = plural(count, f"{built_for.type} device"), str(error).partition("\n")[0]
        return f"torch {torch.__version__} sees {devices} but cannot start: {cause}"
    return None


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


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
    store = fresh_store(f"job{job}", rank, size, timeout)
    group = _init_default_group(device, dist.PrefixStore("group", store), rank, size, timeout)
    if device.type != "cpu":
        dist.all_reduce(torch.zeros(1, device=device))  # the first collective connects the devices, through the store
    # Not `init_device_mesh`, which may add a group that lacks our timeout.
    mesh = DeviceMesh.from_group(group, device.type, mesh_dim_names=(DP,))
    return World.on_mesh(mesh, device, store, timeout)


def _init_default_group(
    device: torch.device, store: dist.Store, rank: int, size: int, timeout: timedelta
) -> dist.ProcessGroup:
    if device.type == "npu":
        os.environ.setdefault("TORCH_HCCL_TRACE_BUFFER_SIZE", "2000")  # the flight recorder, which is off by default
    bound = None if device.type == "cpu" else device
    dist.init_process_group(
        BACKENDS[device.type], store=store, rank=rank, world_size=size, timeout=timeout, device_id=bound
    )
    group = cast(dist.ProcessGroup, dist.group.WORLD)
    # The backend keeps its device, but `new_group` must not inherit it: gloo has no backend for an NPU, and the ranks
    # outside a gloo subgroup would split NCCL's communicator without its members.
    group.bound_device_id = None
    return group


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


def fresh_store(name: str, rank: int, size: int, timeout: timedelta) -> dist.Store:
    """A prefix that no earlier job or restart has used, since the launcher's store still holds their addresses.

    Each rank posts a nonce, and rank 0 answers under that nonce until the rank confirms. A stale nonce gets an
    answer that nobody reads. Restart counts would not do, as they differ between nodes.
    """
    store = dist.PrefixStore(name, LAUNCHER.store())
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

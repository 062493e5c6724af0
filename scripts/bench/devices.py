"""The benchmarks' `--device` option, and time and memory on an accelerator."""

import argparse

import torch

from harness.api import Observer, StepRecord, World
from harness.distributed.rendezvous import BACKENDS, device_type
from harness.errors import UserError

ALLOCATOR_LOG = "+observers.allocator._target_=devices.AllocatorLog"


def parse_with_device(parser: argparse.ArgumentParser, *, least: int = 1) -> argparse.Namespace:
    """Adds `--device`, and refuses an accelerator of which this machine has fewer than `least`."""
    parser.add_argument("--device", choices=BACKENDS, default="cpu", help="where to compute (default: cpu)")
    options = parser.parse_args()
    if any(each.lstrip("+").startswith("train.device=") for each in vars(options).get("overrides", ())):
        parser.error("use --device instead of train.device.")
    try:
        device_type(options.device)
    except UserError as error:
        parser.error(str(error).replace("train.device=", "--device "))
    if most_ranks(options.device, least) < least:
        parser.error(f"this benchmark needs {least} {options.device} devices.")
    return options


def most_ranks(kind: str, wanted: int) -> int:
    return wanted if kind == "cpu" else min(wanted, torch.accelerator.device_count())


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


class AllocatorLog(Observer):
    """Adds the largest rank's allocated bytes, now and at their peak, to each row of the metrics."""

    def __init__(self, world: World) -> None:
        self._world = world

    def on_step(self, record: StepRecord) -> None:
        own = torch.tensor([torch.accelerator.memory_allocated(), torch.accelerator.max_memory_allocated()])
        record.numbers["memory/allocated_bytes"], record.numbers["memory/peak_bytes"] = self._world.max(own).tolist()


def has_bf16(device: str) -> bool:
    return device != "cpu" or any(has for name, has in torch.cpu.get_capabilities().items() if name.endswith("bf16"))

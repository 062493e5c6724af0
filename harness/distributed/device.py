"""Which code runs on which device: what a CPU does differently, and fast paths, which are probed before use."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from typing import Any

import torch
from torch import Tensor

from harness.distributed.world import World

log = logging.getLogger(__name__)

FUSED = "fused"  # in a simulation, the scope of what would be one compiled function
_MAX_COMPILATIONS = 256  # of one function, over all jobs of a sweep
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}  # relative to a result's norm


class Simulation(Enum):
    """Whose code path `harness estimate` follows. Its tensors have shapes but no values, and say they are on a CPU."""

    CPU = "cpu"
    CUDA = "cuda"
    NPU = "npu"


_simulations: list[Simulation] = []


@contextmanager
def simulating(device: Simulation) -> Iterator[None]:
    _simulations.append(device)
    try:
        yield
    finally:
        _simulations.pop()


def is_simulated() -> bool:
    """Whether tensors on the device have no values, so that nothing can be checked or decided by them."""
    return bool(_simulations)


def kind_of(device: torch.device) -> str:
    """`device.type`, or that of the simulated device. Choose a code path by this."""
    return _simulations[-1].value if _simulations else device.type


def is_cpu(device: torch.device) -> bool:
    return kind_of(device) == "cpu"


@dataclass(eq=False)
class FastPath:
    """A faster form of some computation. The code that has it reads `enabled`, and otherwise takes the plain form."""

    name: str
    # Runs that code on a small, fixed input. Returns its results and their gradients.
    probe: Callable[[torch.device, torch.dtype], Sequence[Tensor]]
    # Whether to use it by default, given the kind of device and the precision.
    suits: Callable[[str, torch.dtype], bool] = field(default=lambda kind, dtype: kind == "cuda")
    in_simulation: str = ""  # how `harness estimate` departs from it
    enabled: bool = False

    def difference(self, device: torch.device, dtype: torch.dtype) -> float:
        """The largest relative difference of a result between the two forms. Leaves the path disabled."""
        results = []
        try:
            for self.enabled in (False, True):
                results.append([result.detach().float() for result in self.probe(device, dtype)])
        finally:
            self.enabled = False
        errors = [(fast - plain).norm() / plain.norm().clamp(min=1e-30) for plain, fast in zip(*results, strict=True)]
        return torch.stack(errors).max().item()

    def problem(self, device: torch.device, dtype: torch.dtype) -> str | None:
        try:
            difference = self.difference(device, dtype)
        except Exception as error:  # a missing compiler, an old GPU or a kernel's limit, with no common base class
            log.info("The probe of %s failed.", self.name, exc_info=True)
            cause = str(error).strip().partition("\n")[0][:200].rstrip(".")
            return f"failed with {type(error).__name__}: {cause}"
        return None if difference <= _TOLERANCE[dtype] else f"differs from the plain form by {difference:.2g}"


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`torch.compile`, on first use. Past 8 variants it would run eagerly, and one job can need 7 of them."""
    once = cache(lambda: torch.compile(function, **options))

    def call(*arguments: Any, **keywords: Any) -> Any:
        with torch._dynamo.config.patch(recompile_limit=_MAX_COMPILATIONS):
            return once()(*arguments, **keywords)

    return call


def probe_tensors(shapes: Sequence[Sequence[int]], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Normal values, the same in every call. The global generator, which gives initial weights, is left alone."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(*shape, generator=generator).to(device, dtype) for shape in shapes]


def choose_fast_paths(paths: Sequence[FastPath], wanted: bool | None, world: World, dtype: torch.dtype) -> None:
    """Every rank must call it. A path is enabled only if its probe passes on all. `wanted` is `train.fast_paths`."""
    for path in paths:
        suits = path.suits(kind_of(world.device), dtype) if wanted is None else wanted
        if not all(world.gather_all(suits)):  # nodes may differ in their processors
            continue
        own = None if is_simulated() else path.problem(world.device, dtype)
        world.barrier(f"probing {path.name}")
        failures = [(rank, problem) for rank, problem in enumerate(world.gather_all(own)) if problem]
        path.enabled = not failures
        if failures and world.is_main:
            message = "The plain, slower form of %s is used: on rank %d, the fast one %s. logs/ has the details."
            log.warning(message, path.name, *failures[0])

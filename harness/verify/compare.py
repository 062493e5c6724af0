"""Runs a few steps on one layout. The reference run saves each step; other layouts repeat it from the same weights."""

import copy
import json
import math
import random
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from harness.config.check import check
from harness.config.record import Settings
from harness.data.loader import RankBatches
from harness.distributed.tensors import full_tensor, local_part, local_rows
from harness.distributed.world import World
from harness.engine.metrics import MetricAccumulator
from harness.errors import UserError
from harness.run.build import build_trainer, prepare_data
from harness.run.config import Config
from harness.trace import scope

RANKS = 3


@dataclass(frozen=True)
class Layout:
    name: str
    shares: tuple[float, ...]  # each rank's share of the step's cost; rotated by one rank every step
    accumulates: bool = False  # one example per micro-batch
    parallel: str = "ddp"

    def shares_at(self, step: int) -> tuple[float, ...]:
        offset = (step - 1) % len(self.shares)
        return self.shares[offset:] + self.shares[:offset]


REFERENCE = Layout("one process", (1,))
ACCUMULATING = Layout("one process, accumulating", (1,), accumulates=True)
MULTI_RANK = (
    Layout("three uneven ranks", (4, 1.5, 1.5)),
    Layout("three ranks, one empty", (2, 1, 0)),
    Layout("three ranks, one empty, accumulating, FSDP", (2, 1, 0), accumulates=True, parallel="fsdp"),
)


@dataclass(frozen=True)
class VerifySpec:
    """The settings of a verification, passed to its processes through a file."""

    settings: Settings
    config_dir: str | None
    steps: int
    tolerance: float
    timeout: float

    def save(self, folder: Path) -> None:
        (folder / "spec.json").write_text(json.dumps(asdict(self)), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "VerifySpec":
        return cls(**json.loads((folder / "spec.json").read_text(encoding="utf-8")))


class StepResult(NamedTuple):
    terms: dict[str, float]
    gradients: dict[str, Tensor]
    buffers: dict[str, Tensor]  # after the update
    used_global_rng: bool  # whether the step used a global RNG (torch, numpy or random)


class LayoutRun:
    def __init__(self, spec: VerifySpec, layout: Layout, world: World, folder: Path) -> None:
        settings = copy.deepcopy(spec.settings)
        settings["parallel"] = {"kind": layout.parallel}
        if settings.get("target", {}).get("kind") == "sharded":
            settings["target"]["shard_size"] = None  # it is for another number of ranks
        settings["loader"] |= {"prefetch": 0, **({"micro_batch_size": 1} if layout.accumulates else {})}
        config = check(Config, settings)
        self._spec, self._world, self._folder = spec, world, folder
        self._trainer = build_trainer(config, prepare_data(config, world))
        self._steps = min(spec.steps, self._trainer.steps)
        for step in range(1, self._steps + 1):
            self._trainer.training.loader.shares.set(step, layout.shares_at(step))
        self.step = 0
        self.used_global_rng = False

    def record(self) -> None:
        for shares in self._each_step():
            weights = _cpu_copies(self._trainer.loss.state_dict())
            result = self._run(shares)
            if not math.isfinite(sum(result.terms.values()) + _norm(result.gradients)):
                raise UserError(f"Step {self.step} is not finite even in one process. Lower optim.lr, or fix the loss.")
            for name, tensors in (("weights", weights), ("gradients", result.gradients), ("buffers", result.buffers)):
                save_file(tensors, self._file(name))
            self._file("terms").write_text(json.dumps(result.terms), encoding="utf-8")

    def compare(self) -> dict[str, Any]:
        """The largest relative error, and the first thing that differs by more than the tolerance."""
        worst = 0.0
        for shares in self._each_step():
            self._load(load_file(self._file("weights")))
            result = self._run(shares)
            errors = [each for rank in self._world.gather_all(list(self._errors(result))) for each in rank]
            self.used_global_rng |= any(self._world.gather_all(result.used_global_rng))
            for error, difference in errors:
                if not error <= self._spec.tolerance:
                    return {"step": self.step, "error": error if math.isfinite(error) else None, **difference}
            worst = max(worst, *(error for error, _ in errors))
        return {"error": worst}

    def _each_step(self) -> Iterator[Iterator[RankBatches]]:
        feed = self._trainer.training
        with closing(feed.loader.iterate(feed.plan.steps(self._steps))) as shares:
            for self.step in range(1, self._steps + 1):  # noqa: B020
                yield shares

    def _run(self, shares: Iterator[RankBatches]) -> StepResult:
        trainer, metrics, rng_states = self._trainer, MetricAccumulator(), _global_rng_states()
        with scope("step"):
            share = next(shares)
            step, loss = trainer.step_at(self.step, share), trainer.loss
            trainer.accumulate(step, share, metrics)
            terms = metrics.means(self._world).terms
            saved = loss.state_dict().keys()
            gradients = _cpu_copies(
                {
                    name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                    for name, parameter in loss.named_parameters()
                    if name in saved  # an unused one is frozen only under DDP
                }
            )
            trainer.optimizer.clip()
            trainer.update(step)
            trainer.optimizer.zero_grad()
        buffers = _cpu_copies({name: buffer for name, buffer in loss.named_buffers() if name in saved})
        return StepResult(terms, gradients, buffers, used_global_rng=rng_states != _global_rng_states())

    def _errors(self, result: StepResult) -> Iterator[tuple[float, dict[str, Any]]]:
        """Yields (error, description). Terms are relative to the total loss, and gradients to the full gradient."""
        terms = json.loads(self._file("terms").read_text(encoding="utf-8"))
        for name, expected in terms.items():
            found = result.terms[name]
            message = f"The term '{name}' is {found:.7g}, but {expected:.7g} in one process."
            yield _relative(abs(found - expected), sum(map(abs, terms.values()))), _difference("term", name, message)

        gradients = load_file(self._file("gradients"))
        distances = {name: float((found - gradients[name]).double().norm()) for name, found in result.gradients.items()}
        distance = math.hypot(*distances.values())
        first = next(
            (name for name in distances if not distances[name] < distance / math.sqrt(len(distances))),
            next(iter(distances)),
        )
        share = _relative(distances[first], float(gradients[first].double().norm()))
        message = f"The gradient of {first} is off by {share:.2g} of its norm."
        yield _relative(distance, _norm(gradients)), _difference("parameter", first, message)

        for name, expected in load_file(self._file("buffers")).items():
            distance = float((result.buffers[name].double() - expected.double()).norm())
            message = f"After the update, the buffer {name} differs on rank {self._world.rank}."
            yield _relative(distance, float(expected.double().norm())), _difference("buffer", name, message)

    @torch.no_grad()
    def _load(self, weights: Mapping[str, Tensor]) -> None:
        for name, tensor in self._trainer.loss.state_dict().items():
            part = local_part(tensor)
            part.copy_(weights[name] if part is tensor else weights[name][local_rows(tensor)])

    def _file(self, name: str) -> Path:
        return self._folder / f"step{self.step}-{name}"


def _cpu_copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: full_tensor(tensor.detach()).to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}


def _norm(tensors: Mapping[str, Tensor]) -> float:
    return math.hypot(*(float(tensor.double().norm()) for tensor in tensors.values()))


def _relative(distance: float, scale: float) -> float:
    return distance / scale if scale else (math.inf if distance else 0.0)


def _difference(kind: str, name: str, message: str) -> dict[str, Any]:
    return {"kind": kind, "name": name, "message": message}


def _global_rng_states() -> list[Any]:
    devices = [torch.get_device_module().get_rng_state()] if torch.accelerator.is_available() else []
    numpy_state: Any = np.random.get_state()
    return [
        [state.tolist() for state in (torch.get_rng_state(), *devices, numpy_state[1])],
        numpy_state[2],
        random.getstate(),
    ]

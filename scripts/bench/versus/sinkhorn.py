"""Our Sinkhorn against lightly's. Memory is what a call needs beyond its input."""

import runpy
from collections.abc import Callable
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

import torch
from torch import Tensor

from harness.losses.ibot.sinkhorn import sinkhorn
from versus.contest import Contest, Side
from versus.stopwatch import Stopwatch

TEMPERATURE, ITERATIONS = 0.04, 3
Balance = Callable[[Tensor], Tensor]


def contest(rows: int, prototypes: int) -> Contest:
    def side(build: Callable[[], Balance]) -> Callable[[Stopwatch, Path], None]:
        return partial(_run, build, rows, prototypes)

    sides = [
        Side("ours, keeping its input", side(partial(_ours, overwrite=False))),
        Side("ours, overwriting its input", side(partial(_ours, overwrite=True))),
        Side("lightly", side(_lightly), speed_target=2.5),
    ]
    return Contest(f"Sinkhorn, {rows:,} x {prototypes:,}", sides, rounds=10, weighs=True)


def _ours(*, overwrite: bool) -> Balance:
    return partial(sinkhorn, temperature=TEMPERATURE, iterations=ITERATIONS, overwrite=overwrite)


def _lightly() -> Balance:
    """Loaded by its file, since the package as a whole needs torchvision."""
    theirs = runpy.run_path(str(distribution("lightly").locate_file("lightly/loss/swav_loss.py")))["sinkhorn"]
    return partial(theirs, iterations=ITERATIONS, epsilon=TEMPERATURE)


def _run(build: Callable[[], Balance], rows: int, prototypes: int, watch: Stopwatch, _: Path) -> None:
    torch.manual_seed(0)
    features, directions = (torch.nn.functional.normalize(torch.randn(count, 64)) for count in (rows, prototypes))
    features, directions = features.to(watch.device), directions.to(watch.device)
    balance, logits = build(), features @ directions.T
    while watch.start():
        watch.stop(targets=balance(logits))
        torch.mm(features, directions.T, out=logits)

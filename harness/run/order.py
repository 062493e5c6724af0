from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from harness.diag import autoload
from harness.run.compose import Composer
from harness.run.config import Config
from harness.run.settings import Plain


class SweepJob(NamedTuple):
    folder: Path  # of the sweep
    number: int
    name: str  # the overrides that differ between jobs


@dataclass(frozen=True)
class Order:
    """What the launch hands to one job."""

    config: Config
    settings: Plain  # the same, as plain containers
    overrides: list[str]
    path: Path
    sweep: SweepJob | None
    composer: Composer
    autoload: autoload.Request


class Outcome(NamedTuple):
    status: str  # finished, stopped or failed
    quality: float | None = None  # the loss's own metric, at the end
    signal: str | None = None  # one that reached any rank, and so ends a sweep

from dataclasses import dataclass
from pathlib import Path

from harness.diag import autoload
from harness.run.compose import Composer, Plain
from harness.run.config import Config


@dataclass(frozen=True)
class Order:
    """What the launch hands to one job."""

    config: Config
    settings: Plain  # the same, as plain containers
    overrides: list[str]
    path: Path
    sweep_number: int | None
    composer: Composer
    autoload: autoload.Request

"""What the commands share. Nothing heavy is imported before the arguments are parsed, so --help is quick."""

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.errors import UserError

if TYPE_CHECKING:
    import torch

    from harness.run.config import Config
    from harness.run.record import RunRecord


def parser(command: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(prog=f"harness {command}", description=description, allow_abbrev=False)


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 0")
    return int(text)


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def non_negative(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of at least 0")
    return float(text)


def add_overrides(parser: argparse.ArgumentParser, example: str) -> None:
    parser.add_argument("--config-dir", help="a further folder of config files")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help=f"as for training: {example}")


def compose(options: argparse.Namespace) -> "Config":
    """The checked config. Call it before anything imports torch, which must first hear the autoload switch."""
    from harness.run.config import Config
    from harness.schema import parse

    return parse(Config, compose_settings(options))


def compose_settings(options: argparse.Namespace) -> dict[str, Any]:
    """The same, as plain containers."""
    from harness.diag import autoload
    from harness.run.compose import Composer
    from harness.run.config import Config
    from harness.schema import parse

    settings = Composer(config_dir=options.config_dir).compose(options.overrides)
    if settings.get("resume") not in (None, "auto") or settings.get("repeat"):
        raise UserError("resume=RUN and repeat=RUN apply only to training. Give the run's own overrides instead.")
    autoload.request(settings["autoload"] if isinstance(settings.get("autoload"), bool) else None)
    parse(Config, settings).check_paths()
    return settings


def add_run(parser: argparse.ArgumentParser, example: str) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder, or one of its checkpoints")
    parser.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help=f"such as {example}")


def open_run(path: Path) -> "RunRecord":
    """Like `compose`, it comes before torch."""
    from harness.diag import autoload
    from harness.run.record import RunRecord

    record = RunRecord(path)
    autoload.request(record.settings["autoload"])
    return record


def placement(kind: str, asked: str | None) -> "tuple[torch.device, torch.dtype]":
    import torch

    from harness.engine.device import DTYPES, precision
    from harness.run.rendezvous import device_type

    device = torch.device(device_type(kind))
    return device, DTYPES[precision(asked, device)]

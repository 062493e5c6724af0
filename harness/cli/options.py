"""What the commands share. Nothing heavy is imported before the arguments are parsed, so --help is quick."""

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING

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
    from harness.diag import autoload
    from harness.run.compose import Composer, load_config

    config = load_config(options.overrides, Composer(config_dir=options.config_dir))
    autoload.request(config.autoload)
    return config


def add_run(parser: argparse.ArgumentParser, example: str) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="the folder of a finished run")
    parser.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help=f"such as {example}")


def draft_run(path: Path) -> "RunRecord":
    """Like `compose`, it comes before torch."""
    from harness.diag import autoload
    from harness.run.record import RunRecord

    record = RunRecord(path)
    loss = record.settings["loss"]
    if "num_anchors" not in loss:
        raise UserError(f"{path} trained loss={loss['name']}, not a draft. Its model is ready in {record.export}.")
    autoload.request(record.settings["autoload"])
    return record


def placement(device: str, precision: str | None) -> "tuple[torch.device, torch.dtype]":
    import torch

    from harness.run.rendezvous import device_type

    kind = device_type(device)
    precision = precision or ("fp32" if kind == "cpu" else "bf16")
    return torch.device(kind), {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]

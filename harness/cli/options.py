"""What the commands share. Nothing heavy is imported before the arguments are parsed, so --help is quick."""

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING

from harness.errors import UserError
from harness.terminal import say, shown_path

if TYPE_CHECKING:
    import torch

    from harness.io.run_folder import RunRecord
    from harness.run.spec import JobSpec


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


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")


def add_overrides(parser: argparse.ArgumentParser, example: str) -> None:
    parser.add_argument("--config-dir", help="a further folder of config files")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help=f"as for training: {example}")


def load_job(options: argparse.Namespace) -> "JobSpec":
    """Call it before anything imports torch, since it applies the autoload switch."""
    from harness.config.compose import Composer
    from harness.run import spec

    return spec.load_job(options.overrides, Composer(config_dir=options.config_dir))


def add_run(parser: argparse.ArgumentParser, example: str, also: str = "") -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help=f"a run, a checkpoint, or a sweep for its best job{also}")
    parser.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help=f"such as {example}")


def open_run(options: argparse.Namespace, *, quiet: bool = False) -> "RunRecord":
    """Call it before anything imports torch, since it applies the autoload switch: the run's, unless overridden."""
    from harness.io.run_folder import RunRecord

    options.run = best_job_of(options.run, quiet=quiet)
    record = RunRecord.open(options.run)
    request_autoload(options, record.settings["autoload"])
    if not quiet:
        say_if_unfinished(record.path)
    return record


def best_job_of(path: Path, *, quiet: bool = False) -> Path:
    """`path` itself, unless it is a sweep."""
    from harness.report.ranking import run_or_best_job

    if (best := run_or_best_job(path)) != path and not quiet:
        say(f"The best job of the sweep is {shown_path(best)}.")
    return best


def request_autoload(options: argparse.Namespace, default: bool | None = None) -> None:
    from harness.config.compose import override_value
    from harness.diag import autoload

    if not isinstance(switch := override_value("autoload", options.overrides), bool | None):
        raise UserError(f"autoload={switch} is neither true nor false.")
    autoload.request(default if switch is None else switch)


def say_if_unfinished(path: Path) -> None:
    """For a run that has recorded no end, say whether it is live or was killed. `path` need not be a run."""
    from harness.config.compose import resume_command
    from harness.io.run_folder import RunFolder

    folder = RunFolder.containing(path.expanduser())
    status = folder.read_metadata().get("status") if folder else None
    if folder and status == "running":
        say(f"The run in {shown_path(folder.path)} is still running.")
    elif folder and status == "killed":
        say(f"The run in {shown_path(folder.path)} was killed. Continue it with: {resume_command(folder.path)}")


def placement(kind: str, asked: str | None) -> "tuple[torch.device, torch.dtype]":
    import torch

    from harness.distributed.rendezvous import device_type
    from harness.distributed.tensors import DTYPES, precision

    device = torch.device(device_type(kind))
    return device, DTYPES[precision(asked, device)]

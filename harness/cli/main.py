"""The `harness` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from pkgutil import resolve_name

from harness import __version__
from harness.diag import autoload
from harness.errors import UserError, exit_with_error
from harness.terminal import show, show_warnings

# Each command's function takes its arguments, and is imported only when it is chosen.
_COMMANDS = {
    "train": ("train:train", "train under torchrun: on every accelerator, or on two CPU ranks"),
    "verify": ("verify:main", "check that a config gives the same gradient on any layout"),
    "estimate": ("estimate:main", "say what one rank's step needs, without the hardware or the weights"),
    "rerun": ("rerun:main", "train a run again from its record, and compare the losses"),
    "control": ("control:main", "have a live run save, stop, evaluate or trace at its next step"),
    "evaluate": ("evaluate:main", "evaluate a run or a checkpoint again, or on other data"),
    "data": ("data:main", "show how the data is read, and build its cache"),
    "regenerate": ("regenerate:main", "have the target answer your prompts, as data for its draft"),
    "decode": ("decode:main", "decode with a run's draft: accepted length and measured speed"),
    "export": ("export:main", "write a servable model from a run or a checkpoint"),
    "embed": ("embed:main", "write an image model's features for a set of images"),
    "report": ("report:main", "rebuild every report of a run or a sweep from its files"),
    "runs": ("runs:main", "list the runs under a folder, with their quality and the settings that differ"),
    "phases": ("phases:main", "statistics of a phase log"),
    "compare": ("compare:main", "say whether one set of runs is faster than another, and whether it is better"),
    "sync": ("sync:main", "send W&B whatever it lacks of a run or a sweep"),
    "dashboard": ("dashboard:main", "build a W&B workspace for your runs"),
}
_TAKE_OVERRIDES = ("train", "verify", "estimate", "data", "regenerate")


def main(argv: Sequence[str] | None = None) -> None:
    if argv is None and sys.argv[1:2] == ["-sc"]:
        _complete()
        return
    parser = argparse.ArgumentParser(
        prog="harness",
        description="Lockstep, a training harness that gives the same answer on any number of ranks.",
        epilog="commands:\n" + "\n".join(f"  {name:<12}{words}" for name, (_, words) in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"lockstep-harness {__version__}")
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="see `harness COMMAND --help`")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="...")
    chosen = parser.parse_args(argv)
    show_warnings()
    function, _ = _COMMANDS[chosen.command]
    try:
        with autoload.reporting_load_failure():
            resolve_name(f"harness.cli.{function}")(chosen.arguments)
    except UserError as error:
        exit_with_error(error)
    except KeyboardInterrupt:
        sys.exit(130)


def _complete() -> None:
    """Hydra's shell completion, which expects overrides right after the program's name."""
    if sys.argv[-1].startswith("query="):
        _, _, rest = os.environ.get("COMP_LINE", "").lstrip().partition(" ")
        command, has_ended, overrides = rest.lstrip().partition(" ")
        if not has_ended:
            show(" ".join(name for name in _COMMANDS if name.startswith(command)))
        if not has_ended or command not in _TAKE_OVERRIDES:
            return
        os.environ["COMP_LINE"] = f"harness {overrides}"
    resolve_name("harness.cli.train:main")()

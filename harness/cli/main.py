"""The `harness` command."""

import argparse
import sys
from collections.abc import Sequence

from harness import __version__
from harness.errors import UserError

_COMMANDS = {
    "train": "train under torchrun: on every accelerator, or on two CPU ranks",
    "data": "show how the data is read, and build its cache",
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="harness",
        description="Lockstep, a training harness that gives the same answer on any number of ranks.",
        epilog="commands:\n" + "\n".join(f"  {name:<12}{words}" for name, words in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"lockstep-harness {__version__}")
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="see `harness COMMAND --help`")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="...")
    chosen = parser.parse_args(argv)
    try:
        {"train": _train, "data": _data}[chosen.command](chosen.arguments)
    except UserError as error:
        from harness.run.launch import refuse

        refuse(error)
    except KeyboardInterrupt:
        sys.exit(130)


def _train(arguments: list[str]) -> None:
    from harness.cli.train import train

    train(arguments)


def _data(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="harness data", description=f"{_COMMANDS['data'].capitalize()}.")
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    parser.add_argument("--config-dir", help="a further folder of config files")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for training: data.path=FILE loss=dpo")
    options = parser.parse_args(arguments)

    from harness.run.compose import Composer, load_config

    config = load_config(options.overrides, Composer(config_dir=options.config_dir))

    from contextlib import closing

    from harness.diag import autoload

    autoload.request(config.autoload)

    from harness.cli.data import describe
    from harness.models.source import ModelSource
    from harness.report.console import TaskProgress, make_console
    from harness.trace import listening

    with closing(TaskProgress(make_console(stderr=True))) as bars, listening(bars):
        describe(
            config.data,
            ModelSource(config.model).tokenizer,
            pairs=config.loss.reads_pairs,
            as_json=options.json,
        )

"""Rebuild every report of a run or a sweep from its recorded files, as after a kill."""

from pathlib import Path

from harness.cli import options as shared
from harness.errors import UserError
from harness.terminal import show


def main(arguments: list[str]) -> None:
    parser = shared.parser("report", __doc__)
    parser.add_argument("folder", type=Path, metavar="RUN_OR_SWEEP", help="the folder that training printed")
    folder = parser.parse_args(arguments).folder.expanduser()

    from harness.report.page.rebuild import Rebuild

    rebuild = Rebuild()
    for path in rebuild.everything(folder):
        show(f"Wrote {path}")
    for run in rebuild.runs:
        shared.say_if_unfinished(run)
    for silent in rebuild.silent:
        show(f"Warning: {silent}")
    if rebuild.problems.found:
        raise UserError("\n".join(dict.fromkeys(rebuild.problems.found)))

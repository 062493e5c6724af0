"""Have a live run save, stop, evaluate or trace at its next step. It works from any machine that sees the folder."""

import socket
import time
from pathlib import Path

from harness.cli import options as shared
from harness.diag.action_log import describe, read_actions
from harness.errors import UserError
from harness.io.requests import ACTIONS
from harness.io.run_folder import RunFolder
from harness.io.sweep_folder import SweepFolder
from harness.terminal import show, shown_path

_POLL_SECONDS = 0.1


def main(arguments: list[str]) -> None:
    parser = shared.parser("control", __doc__)
    parser.add_argument("run", type=Path, metavar="RUN", help="a run, or a sweep for each of its live jobs")
    parser.add_argument("action", choices=ACTIONS, metavar="ACTION", help=", ".join(ACTIONS))
    parser.add_argument(
        "--wait", type=shared.non_negative, default=10, metavar="SECONDS", help="for the run to take it up; default: 10"
    )
    options = parser.parse_args(arguments)
    runs, sweep = [RunFolder(options.run.expanduser())], SweepFolder(options.run.expanduser())
    if sweep.is_sweep and not (runs := [job for job in sweep.jobs() if job.control.is_dir() and _is_live(job)]):
        raise UserError(f"No job of the sweep {shown_path(sweep.path)} is live.")
    for run in runs:
        _ask(run, options.action, options.wait)


def _ask(folder: RunFolder, action: str, seconds: float) -> None:
    _check_live(folder)
    request, earlier = folder.control / action, len(list(read_actions(folder.diag, action)))
    try:
        request.touch()
    except OSError as error:
        raise UserError(
            f"{request} cannot be written: {error.strerror}. Ask as the user who started the run."
        ) from None

    deadline = time.monotonic() + seconds
    while request.exists() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    if lines := list(read_actions(folder.diag, action))[earlier:]:
        show(describe(lines[-1]))
    elif request.exists():
        show(f"The request is in {shown_path(folder.control)}. The run will {action} when its next step ends.")
    elif folder.control.is_dir():
        show(f"The run has taken it up. The findings will be in {shown_path(folder.diag.actions)} and on its page.")
    else:
        raise UserError(f"The run in {shown_path(folder.path)} has ended, and recorded no {action}.")


def _is_live(folder: RunFolder) -> bool:
    metadata = folder.read_metadata()
    # Some file systems keep a lock to the machine that took it, so from elsewhere a live run may look killed.
    is_elsewhere = any(machine["host"] != socket.gethostname() for machine in metadata.get("hardware", [])[:1])
    return metadata["status"] == "running" or (metadata["status"] == "killed" and is_elsewhere)


def _check_live(folder: RunFolder) -> None:
    if not folder.is_run:
        raise UserError(f"{folder.path} is not a run: it has no run.json. {folder.suggestion()}")
    if not _is_live(folder):
        status = folder.read_metadata()["status"]
        raise UserError(f"The run in {shown_path(folder.path)} is not live: its status is {status}.")
    if not folder.control.is_dir():
        raise UserError(
            f"The run in {shown_path(folder.path)} takes no requests: it is ending, or an older Lockstep started it. "
            "SIGUSR1 still has it save and stop."
        )

"""Send W&B whatever it lacks of a run or a sweep: its offline parts, then the missing rows of metrics.jsonl.

Without a login, the missing rows become a further offline part.
"""

import dataclasses
import sys
from pathlib import Path

from harness.cli import options as shared
from harness.config.check import check
from harness.errors import UserError
from harness.io.run_folder import RunRecord
from harness.io.sweep_folder import SweepFolder
from harness.report.config import WandbConfig
from harness.report.console import make_console, show_fields
from harness.report.ranking import SweepSummary
from harness.report.wandb_run import Identity, WandbRun, choose_mode
from harness.report.wandb_sweep import upload_summary
from harness.terminal import shown_path


def main(arguments: list[str]) -> None:
    parser = shared.parser("sync", __doc__)
    parser.add_argument("folder", type=Path, metavar="RUN_OR_SWEEP", help="the folder that training printed")
    limit = "the longest wait for an upload (default: 600)"
    parser.add_argument("--timeout", type=shared.positive_int, default=600, metavar="SECONDS", help=limit)
    options = parser.parse_args(arguments)
    folder = options.folder.expanduser()
    jobs = SweepFolder(folder).jobs()
    records = [RunRecord.open(path) for path in [job.path for job in jobs] or [folder]]
    for record in records:
        if record.status == "running":
            raise UserError(f"The run in {record.path} is still running. Sync it once it has ended.")
        if "wandb_id" not in record.metadata:
            raise UserError(f"The run in {record.path} ended before it recorded its command. Start it again.")
        shared.say_if_unfinished(record.path)

    configs = [check(WandbConfig, each.settings["wandb"] | {"mode": "auto"}) for each in records]
    configs = [dataclasses.replace(each, timeout=options.timeout) for each in configs]
    if (mode := choose_mode(configs[0])) == "disabled":
        raise UserError("W&B is disabled here. Unset WANDB_MODE, or run `wandb enabled`.")
    sent = {record.path: _sync(record, config, mode) for record, config in zip(records, configs, strict=True)}
    if jobs and (summary := upload_summary(SweepSummary.read(SweepFolder(folder)), configs[0])):
        sent[folder] = summary

    console = make_console()
    for path, run in sent.items():
        outcome = "is in W&B" if run.mode == "online" else "is complete in W&B's offline files"
        console.print(f"{shown_path(path)} {'was not sent' if run.has_failed else outcome}.", style="bold")
        show_fields(console, run.next_steps)
    sys.exit(int(any(run.has_failed or run.mode != mode for run in sent.values())))


def _sync(record: RunRecord, config: WandbConfig, mode: str) -> WandbRun:
    identity, quality = Identity.of(record.path, record.metadata, record.settings), record.metadata["quality"]
    best = (quality["metric"], quality["higher_is_better"])
    options = {"resumes": True, "record_command": False, "every": record.settings.get("log", {}).get("every", 1)}
    run = WandbRun(config, mode, record.path.absolute(), identity, quality=best, **options)
    run.__enter__().finish(failed=record.status in ("failed", "killed"))
    return run

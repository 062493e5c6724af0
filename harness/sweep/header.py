"""What a sweep prints before its first job: its folder, the disk that it needs and how it will run."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from harness.config.hydra_keys import has_own_launcher
from harness.errors import format_bytes, plural
from harness.io.run_folder import RunFolder
from harness.io.sweep_folder import SweepFolder
from harness.report.console import make_console, show_fields
from harness.run.config import Config
from harness.run.launch import Launch
from harness.terminal import shown_path


def print_header(
    launch: Launch, folder: SweepFolder, title: str, left: Sequence[Config], groups: list[range], more: dict[str, str]
) -> None:
    """`left` are the configs of the jobs that will run."""
    from harness.run.footprint import disk_need

    need, unknown = disk_need(left, at_once=len(left) if has_own_launcher(launch.hydra) else len(groups))
    free, console = shutil.disk_usage(folder.path).free, make_console()
    disk = f"up to {format_bytes(need)} for exports and checkpoints; {format_bytes(free)} free"
    fields = {
        "Folder": shown_path(folder.path),
        "Disk": disk + f"; {unknown} jobs of unknown size" * bool(unknown),
    }
    if len(groups) > 1:
        log = RunFolder(Path("JOB")).console_log
        fields["Side by side"] = f"{len(groups)} jobs, on {plural(len(groups[0]), 'rank')} each; they print to {log}"
    console.print(title, style="bold")
    show_fields(console, fields | more)
    if need > free:
        console.print("Warning: that may not fit. Set checkpoint.keep_finished=false.", style="yellow")


def describe_pruning(config: Config) -> str:
    every = config.eval.every
    if not config.search.prune:
        return "off"
    if not every or (config.train.epochs is None and every >= config.train.steps):
        return "none, since no evaluation comes before the last step; lower eval.every"
    steps = f"{every}, {2 * every}, {4 * every} and so on"
    return f"the worst {config.search.prune:.0%}, at steps {steps}"

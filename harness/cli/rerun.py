"""Train a run again from its record: say first what differs now, and last whether the losses matched."""

import itertools
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from harness.cli import options as shared
from harness.diag.action_log import read_actions
from harness.errors import UserError, listed
from harness.io.run_folder import RunFolder, RunRecord
from harness.io.sweep_folder import SweepFolder
from harness.redaction import redact_diff
from harness.terminal import command_line, shown_path

if TYPE_CHECKING:
    from harness.run.config import Config

_TOLERANCE = 1e-3  # relative; what another layout's rounding may grow to
_MAX_PACKAGES = 12


def main(arguments: list[str]) -> None:
    parser = shared.parser("rerun", __doc__)
    shared.add_run(parser, "data.path=FILE, for data that has moved")
    parser.add_argument("--ranks", type=shared.positive_int, metavar="N", help="default: the run's, if they fit here")
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="default: beside the run, as RUN-rerun1")
    options = parser.parse_intermixed_args(arguments)

    from harness.cli.train import ranks_here, torchrun
    from harness.config.compose import as_override
    from harness.report.console import make_console, show_fields
    from harness.run.spec import load_recorded_job

    record, console = shared.open_run(options), make_console()
    if not _losses(record.folder):
        raise UserError(f"{record.path} trained no step, so there is nothing to repeat. Name another run.")
    overrides = ["diag.fault.kind=null", *options.overrides]
    if record.status != "finished":
        overrides.insert(0, f"train.stop_after={max(_losses(record.folder))}")
    config = load_recorded_job(record, overrides).config
    ranks = options.ranks or ranks_here(config, wanted=record.metadata["world_size"])
    differences = dict(_differences(record, config, ranks))
    console.print(f"What differs from {shown_path(record.path)}", style="bold")
    show_fields(console, differences or {"Nothing": "code, packages, model, data and ranks are the same"})
    console.print()

    output = options.output or _free_name(record)
    where = [as_override("repeat", str(record.path.absolute())), as_override("hydra.run.dir", str(output.absolute()))]
    if code := torchrun(ranks, [*where, *overrides]):
        sys.exit(code)
    matched, verdict = compare_losses(_losses(record.folder), _losses(RunFolder(output)))
    console.print(f"\n{verdict}", style="bold")
    sys.exit(int(not matched))


def compare_losses(before: dict[int, float | None], after: dict[int, float | None]) -> tuple[bool, str]:
    gaps = {step: _gap(before[step], after[step]) for step in before if step in after}
    steps = f"all {len(gaps)} steps" if len(gaps) == len(before) else f"the {len(gaps)} of {len(before)} steps repeated"
    if (first := next((step for step, gap in gaps.items() if gap > _TOLERANCE), None)) is not None:
        return False, f"The losses did not match: step {first} gave {after[first]}, and {before[first]} before."
    if not any(gaps.values()):
        return True, f"The losses matched bit for bit on {steps}."
    return True, f"The losses matched within {max(gaps.values()):.1e} on {steps}."


def _gap(before: float | None, after: float | None) -> float:
    if before == after:
        return 0.0
    return math.inf if before is None or after is None else abs(after - before) / max(abs(before), abs(after))


def _losses(run: RunFolder) -> dict[int, float | None]:
    return {row["step"]: row["train/loss"] for row in run.read_metrics() if "train/loss" in row}


def _differences(record: RunRecord, config: "Config", ranks: int) -> Iterator[tuple[str, str]]:
    from harness.models.source import ModelSource
    from harness.run import provenance

    metadata, code, packages = record.metadata, provenance.code_state(), provenance.installed_packages()
    diff = record.path / metadata["diff"] if metadata["diff"] else None
    if (code.commit, redact_diff(code.diff)) != (metadata["commit"], diff.read_text(encoding="utf-8") if diff else ""):
        now = "other uncommitted changes" if code.commit == metadata["commit"] else f"commit {code.commit or 'unknown'}"
        steps = [
            f"git checkout {metadata['commit']}",
            *([command_line("git", "apply", str(diff.absolute()))] if diff else []),
        ]
        yield (
            "Code",
            f"{now}; the run's is `{' && '.join(steps)}`" if metadata["commit"] else f"{now}; it ran from a wheel",
        )
    changed = [
        f"{name} {metadata['packages'].get(name, 'absent')} -> {packages.get(name, 'absent')}"
        for name in sorted(packages | metadata["packages"], key=lambda name: (name not in metadata["versions"], name))
        if packages.get(name) != metadata["packages"].get(name)
    ]
    if changed:
        yield "Packages", listed(changed, _MAX_PACKAGES)
    if (source := ModelSource(config.model)).revision != record.revision:
        yield "Model", f"{source.name} has other weights"
    if config.load_data(source).fingerprint != metadata["data"]["fingerprint"]:
        yield "Data", f"{config.data.describe() or 'the built-in data'} gives other examples"
    if ranks != metadata["world_size"]:
        yield "Ranks", f"{metadata['world_size']} -> {ranks}"
        if any(read_actions(record.folder.diag, "rebalance")):
            yield "Shares", "equal, since the recorded ones are for another number of ranks"
    if midway := [change for resume in metadata["resumes"] for change in resume["changed"]]:
        yield "Settings", f"the run changed {', '.join(midway)} on the way; the last ones now hold from the start"


def _free_name(record: RunRecord) -> Path:
    """Beside the run, or for a job of a sweep, beside the sweep."""
    run = record.path.resolve()
    job, sweep = record.metadata["sweep"], SweepFolder.containing(run).path
    stem = sweep.with_name(f"{sweep.name}-job{job['job']}") if job else run
    names = (stem.with_name(f"{stem.name}-rerun{number}") for number in itertools.count(1))
    return next(name for name in names if not name.exists())

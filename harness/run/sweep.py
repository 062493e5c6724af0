"""A multirun as a whole: what is checked before its first job, and what is said after its last."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.errors import UserError
from harness.report.console import make_console, show_fields, shown_path
from harness.run.compose import Composer
from harness.run.config import Config
from harness.run.folder import RunFolder
from harness.run.order import SweepJob
from harness.run.record import RunRecord
from harness.run.redact import redact
from harness.run.resume import check_settings
from harness.run.settings import Plain
from harness.schema import parse


@dataclass
class Sweep:
    composer: Composer
    overrides: Sequence[str]
    jobs: list[Plain]
    swept_keys: list[str]
    uses_submitit: bool
    is_adaptive: bool  # a sweeper draws the jobs, so that only Hydra's first guess at them is known

    @classmethod
    def check(cls, composer: Composer, overrides: Sequence[str], jobs: list[Plain]) -> "Sweep":
        hydra = composer.hydra_settings(overrides)
        submitit, adaptive = "submitit" in hydra.launcher._target_, "BasicSweeper" not in hydra.sweeper._target_
        sweep = cls(composer, overrides, jobs, composer.swept_keys(overrides), submitit, adaptive)
        if sweep.starts_its_own_ranks and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise UserError(
                "Under torchrun every rank would run this launcher or sweeper by itself. Start it with `python` or "
                "`harness train`; for several ranks a job, use submitit with hydra.launcher.tasks_per_node."
            )
        return sweep

    @property
    def starts_its_own_ranks(self) -> bool:
        return self.uses_submitit or self.is_adaptive

    def announce(self) -> None:
        """Every rank calls it, since they agree on the folder here."""
        self.folder = Path(self.composer.hydra_settings(self.overrides).sweep.dir).absolute()
        if self.is_adaptive:
            return
        earlier = {number: RunFolder(self.folder / str(number)) for number in range(len(self.jobs))}
        records = {number: RunRecord(folder.path) for number, folder in earlier.items() if folder.has_results}
        for number, record in records.items():
            check_settings(record, self.jobs[number], strict=True)
        if not _is_main():
            return
        from harness.run.footprint import disk_need

        finished = [number for number, record in records.items() if record.status == "finished"]
        left = [parse(Config, job) for number, job in enumerate(self.jobs) if number not in finished]
        need, unknown = disk_need(left, at_once=self.uses_submitit)
        free = shutil.disk_usage(next(filter(Path.exists, [self.folder, *self.folder.parents]))).free
        disk = f"up to {_size(need)} for exports and checkpoints; {_size(free)} free"
        console = make_console()
        console.print(f"Sweep of {len(self.jobs)} jobs", style="bold")
        fields = {"Folder": shown_path(self.folder), "Disk": disk + f"; {unknown} jobs of unknown size" * bool(unknown)}
        if records:
            fields["Earlier"] = f"{len(finished)} finished and are skipped, {len(records) - len(finished)} go on"
        show_fields(console, fields)
        if need > free:
            console.print("Warning: that may not fit. Set checkpoint.keep_finished=false.", style="yellow")

    def enter_job(self, hydra: Any) -> SweepJob:
        if self.uses_submitit and "RANK" not in os.environ:
            _adopt_submitit_ranks()
        overrides = [each for each in hydra.overrides.task if self._tells_jobs_apart(each)]
        job = SweepJob(self.folder, int(hydra.job.num), redact(" ".join(overrides)) or f"job {hydra.job.num}")
        if _is_main():
            make_console().print(f"\nJob {job.number}: {job.name}", style="bold")
        return job

    def summarise(self) -> bool:
        """Whether any job failed, as far as rank 0 can tell from the folder."""
        if not _is_main():
            return False
        from harness.report.page import write_sweep_report
        from harness.report.ranking import SweepSummary

        summary = SweepSummary.read(self.folder)
        summary.save()
        write_sweep_report(self.folder)
        summary.show(make_console())
        summary.upload(parse(Config, self.jobs[0]).wandb)
        return any(job["status"] == "failed" for job in summary.jobs)

    def _tells_jobs_apart(self, override: str) -> bool:
        is_drawn = self.is_adaptive and override not in self.overrides
        return is_drawn or override.partition("=")[0].lstrip("+") in self.swept_keys


def _adopt_submitit_ranks() -> None:
    """Set the variables that torchrun would have set."""
    from submitit.helpers import TorchDistributedEnvironment

    TorchDistributedEnvironment().export(set_cuda_visible_devices=False)


def _is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{count / 1e6:,.0f} MB"

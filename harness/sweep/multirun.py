"""Runs a multirun through Hydra's sweeper, with checks before its first job and a summary after its last."""

import dataclasses
import os
import shutil
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from harness.config.compose import as_override, override_key, resolve, run_hydra
from harness.diag import autoload
from harness.errors import UserError, exit_with_error
from harness.io.run_folder import RunRecord, SweepFolder
from harness.redaction import redact
from harness.report.config import WandbConfig
from harness.report.console import make_console, show_fields
from harness.run.resume import check_settings
from harness.run.spec import JobResult, JobSpec, Launch, SweepJob
from harness.terminal import shown_path


class _SweepStopped(BaseException):
    """Not an `Exception`, after which Hydra would start the next job."""


class Sweep:
    """submitit pickles it, so it holds no `Config`, which may refer to a user's class."""

    def __init__(self, launch: Launch, overrides: list[str]) -> None:
        self._composer, self._autoload = launch.jobs[0].composer, launch.jobs[0].autoload
        self._overrides, self._swept_keys = overrides, launch.swept_keys or []
        self._uses_submitit = "submitit" in launch.hydra.launcher._target_
        self._requeues = self._uses_submitit and bool(launch.hydra.launcher.get("max_num_timeout"))
        self._minutes = launch.hydra.launcher.get("timeout_min")  # submitit's limit on a job
        self._is_adaptive = "BasicSweeper" not in launch.hydra.sweeper._target_  # its jobs are not known in advance
        if self.starts_its_own_ranks and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise UserError(
                "Under torchrun every rank would run this launcher or sweeper by itself. Start it with `python` or "
                "`harness train`; for several ranks a job, use submitit with hydra.launcher.tasks_per_node."
            )

    @property
    def starts_its_own_ranks(self) -> bool:
        return self._uses_submitit or self._is_adaptive

    def run(self, launch: Launch, run_job: Callable[[JobSpec, Path], JobResult]) -> list[JobResult]:
        """Every rank calls it. Rank 0's results also cover the jobs that ran in other processes."""
        folder, results = SweepFolder(Path(launch.hydra.sweep.dir).absolute()), list[JobResult]()
        if not self._is_adaptive:
            self._check_folder(folder, launch.jobs)
        # Hydra would resolve a ${now:...} in the folder's name again, seconds later.
        position = max(map(sys.argv.index, self._overrides), default=len(sys.argv) - 1) + 1
        sys.argv.insert(position, as_override("hydra.sweep.dir", str(folder.path)))

        def task(composed: DictConfig) -> float:
            results.append(result := run_job(self._enter_job(composed), Path(HydraConfig.get().runtime.output_dir)))
            if (result.status, result.signal) == ("stopped", "SIGUSR2") and self._requeues:
                signal.raise_signal(signal.SIGUSR2)  # now that the job is saved, for submitit's own handler
            if result.signal and not self._uses_submitit:  # whose jobs each have a process of their own
                raise _SweepStopped
            return result.objective

        with suppress(_SweepStopped), self._guarding_pickles(folder, launch):
            run_hydra(task)
        return results + (_summarise(folder, launch.jobs[0].config.wandb) if _is_main() else [])

    @contextmanager
    def _guarding_pickles(self, folder: SweepFolder, launch: Launch) -> Iterator[None]:
        """submitit hands a job its config in a pickle. One with a secret is private, and deleted after the sweep."""
        given = [[job.settings, job.overrides] for job in launch.jobs]
        if not self._uses_submitit or redact(given) == given:
            yield
            return
        folder.submitit.mkdir(mode=0o700, parents=True, exist_ok=True)
        yield  # after an error, jobs in the queue may still need them
        for path in folder.submitit.rglob("*.pkl"):
            path.unlink()

    def _check_folder(self, folder: SweepFolder, jobs: list[JobSpec]) -> None:
        """Refuse other settings for a job that has run there, and print what the sweep needs."""
        started = (number for number in range(len(jobs)) if folder.job(number).has_results)
        records = {number: RunRecord.open(folder.job(number).path) for number in started}
        for number, record in records.items():
            check_settings(record, jobs[number].config, jobs[number].settings, strict=True)
        if not _is_main():
            return
        from harness.run.footprint import disk_need

        finished = [number for number, record in records.items() if record.status == "finished"]
        left = [job.config for number, job in enumerate(jobs) if number not in finished]
        need, unknown = disk_need(left, at_once=self._uses_submitit)
        free = shutil.disk_usage(next(filter(Path.exists, [folder.path, *folder.path.parents]))).free
        disk = f"up to {_size(need)} for exports and checkpoints; {_size(free)} free"
        console = make_console()
        console.print(f"Sweep of {len(jobs)} jobs", style="bold")
        fields = {"Folder": shown_path(folder.path), "Disk": disk + f"; {unknown} jobs of unknown size" * bool(unknown)}
        if self._uses_submitit:
            then = "queues again" if self._requeues else "stops; see hydra.launcher.max_num_timeout"
            fields["Time limit"] = f"{self._minutes} minutes, at which a job saves and {then}"
        if records:
            fields["Earlier"] = f"{len(finished)} finished and are skipped, {len(records) - len(finished)} continue"
        show_fields(console, fields)
        if need > free:
            console.print("Warning: that may not fit. Set checkpoint.keep_finished=false.", style="yellow")

    def _enter_job(self, composed: DictConfig) -> JobSpec:
        """The sweeper composes each job itself, possibly in another process and with values that it has just drawn."""
        if self._uses_submitit and "RANK" not in os.environ:
            from submitit.helpers import TorchDistributedEnvironment

            TorchDistributedEnvironment().export(set_cuda_visible_devices=False)  # the variables that torchrun sets
        autoload.keep_transformers_from_loading(self._autoload)
        hydra = HydraConfig.get()
        try:
            spec = JobSpec.checked(resolve(composed), hydra.overrides.task, self._composer, self._autoload)
        except UserError as error:
            exit_with_error(UserError(f"Job {hydra.job.num}: {error}"))
        differing = [
            each.removeprefix("++")  # which the user need not have typed
            for each in hydra.overrides.task
            if override_key(each) in self._swept_keys or (self._is_adaptive and each not in self._overrides)
        ]
        job = SweepJob(int(hydra.job.num), " ".join(redact(differing)) or f"job {hydra.job.num}")
        if _is_main():
            make_console().print(f"\nJob {job.number}: {job.name}", style="bold")
        return dataclasses.replace(spec, sweep=job)


def _summarise(folder: SweepFolder, wandb: WandbConfig) -> list[JobResult]:
    """Write and print the ranking. Returns the failures that the jobs' folders record."""
    from harness.report.page.sweep import write_sweep_report
    from harness.report.ranking import SweepSummary

    summary = SweepSummary.read(folder)
    summary.save()
    write_sweep_report(folder)
    summary.show(make_console())
    summary.upload(wandb)
    return [JobResult("failed") for job in summary.jobs if job["status"] in ("failed", "killed")]


def _is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{count / 1e6:,.0f} MB"

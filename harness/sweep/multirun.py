"""A sweep from start to end: check it, plan its jobs, run them, and rank them."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from omegaconf import OmegaConf

from harness.config.compose import interpolating
from harness.config.hydra_keys import has_own_sweeper
from harness.diag import autoload
from harness.distributed import launcher
from harness.distributed.launcher import LauncherLostError
from harness.errors import UserError, listed, plural
from harness.io import lock
from harness.io.run_folder import RunFolder
from harness.io.sweep_folder import SweepFolder
from harness.redaction import redact
from harness.report.console import make_console
from harness.report.ranking import SweepSummary, measure
from harness.report.wandb_agent import Agent
from harness.report.wandb_sweep import next_steps, upload_summary
from harness.run.config import Config
from harness.run.hydra_job import HydraRuntime
from harness.run.launch import Launch
from harness.run.spec import JobResult
from harness.sweep import plugins
from harness.sweep.grid import Grid
from harness.sweep.header import describe_pruning, print_header
from harness.sweep.jobs import JobList, JobSource
from harness.terminal import say

if TYPE_CHECKING:
    from harness.sweep.worker import Worker


def check_sweep(launch: Launch) -> None:
    """What can be refused before torch is imported."""
    config = launch.jobs[0].config
    if plugins.uses_plugins(launch):
        plugins.check_plugins(launch)
    if config.search.kind == "grid" and not has_own_sweeper(launch.hydra):
        return
    measures = dict.fromkeys(measure(job.config.loss.quality.metric, job.config.loss.name) for job in launch.jobs)
    if len(measures) > 1:
        raise UserError(f"A search needs one metric, but its jobs have {listed(measures)}. Search each loss by itself.")
    if config.search.kind == "optuna" and not launch.command.swept:
        raise UserError("search=optuna has nothing to search. Add a range, such as 'optim.lr=interval(1e-4,1e-3)'.")
    if config.search.kind == "optuna" and importlib.util.find_spec("optuna") is None:
        raise UserError("search=optuna needs an extra package: pip install optuna")


def run_sweep(launch: Launch, agent: Agent | None) -> list[JobResult]:
    """Every rank calls it. Returns what decides the exit status."""
    check_sweep(launch)
    ranks, config = int(os.environ.get("WORLD_SIZE", "1")), launch.jobs[0].config
    if ranks % (size := config.sweep.ranks_per_job or ranks):
        fitting = " or ".join(str(each) for each in range(1, ranks + 1) if ranks % each == 0)
        raise UserError(
            f"sweep.ranks_per_job={size} does not divide the launch's {plural(ranks, 'rank')}. Use {fitting}."
        )
    autoload.import_torch()
    with interpolating(launch.command.root):
        folder = SweepFolder(Path(launch.hydra.sweep.dir).absolute())
    hydra = HydraRuntime(launch.command)
    with hydra.multirun():
        if plugins.uses_plugins(launch):
            return _run_with_plugins(launch, hydra, folder, agent)
        groups = [range(first, first + size) for first in range(0, ranks, size)]
        return _run_on_ranks(launch, hydra, folder, agent, groups[: launch.hydra.sweeper.max_batch_size])


def _run_on_ranks(
    launch: Launch, hydra: HydraRuntime, folder: SweepFolder, agent: Agent | None, groups: list[range]
) -> list[JobResult]:
    from harness.sweep.worker import Worker

    worker = Worker(launch, hydra)
    try:
        if worker.mailbox.rank == 0:
            worker.mailbox.end(_lead(worker, launch, folder, agent, groups))
        return worker.follow()
    except LauncherLostError as error:
        if worker.last_result and worker.last_result.signal == launcher.EXIT:  # the job has said so
            return [worker.last_result]
        if launcher.prints_for_its_node():
            say(f"Error: {error}")
        return [JobResult("failed", signal=launcher.EXIT)]


def _lead(
    worker: "Worker", launch: Launch, folder: SweepFolder, agent: Agent | None, groups: list[range]
) -> list[JobResult]:
    from harness.sweep.scheduler import Scheduler

    config, metrics = launch.jobs[0].config, {job.config.loss.quality.metric for job in launch.jobs}
    try:
        with _locked(folder):
            source = _plan(launch, JobList(launch, folder, agent), groups)
            scheduler = Scheduler(source, worker.mailbox, groups, metrics.pop() if len(metrics) == 1 else "quality")
            try:
                worker.lead(scheduler)
            finally:
                summary = _summarise(folder, config)
        if scheduler.error:
            raise scheduler.error
    except LauncherLostError:
        raise
    except UserError as error:  # the other ranks cannot see it, and would wait for a job
        say(f"Error: {error}")
        return [JobResult("refused")]
    return _outcome(scheduler.results, summary, is_search=config.search.kind != "grid")


def _run_with_plugins(launch: Launch, hydra: HydraRuntime, folder: SweepFolder, agent: Agent | None) -> list[JobResult]:
    config, is_adaptive = launch.jobs[0].config, has_own_sweeper(launch.hydra)
    with _locked(folder):
        if is_adaptive and folder.jobs():
            raise UserError(f"{folder.path} holds jobs, and this sweeper cannot go on. Choose another hydra.sweep.dir.")
        if is_adaptive:
            folder.job_list.unlink(missing_ok=True)
        grid = None if is_adaptive else _plan_grid(launch, JobList(launch, folder, agent), [])
        results = plugins.run_with_plugins(launch, hydra, folder, [job for job, _ in grid.left] if grid else None)
        summary = _summarise(folder, config, agent)
    ran = {job.number for job, _ in grid.left} if grid else {job["job"] for job in summary.jobs}
    results += [
        JobResult("failed") for job in summary.jobs if job["job"] in ran and job["status"] in ("failed", "killed")
    ]
    return _outcome(results, summary, is_search=is_adaptive)


def _plan(launch: Launch, jobs: JobList, groups: list[range]) -> JobSource:
    config = launch.jobs[0].config
    if config.search.kind == "grid":
        return _plan_grid(launch, jobs, groups)
    from harness.sweep.search import Search

    search, (metric, higher) = Search(launch, jobs, len(groups)), config.loss.quality
    fields = {"Goal": f"the {'highest' if higher else 'lowest'} {metric}", "Pruning": describe_pruning(config)}
    fields |= {"Earlier": f"{plural(search.done, 'trial')} done"} if jobs.entries else {}
    left = [config] * max(0, config.search.trials - search.done)
    _save_plan(launch, jobs)
    print_header(launch, jobs.folder, f"Search of {plural(config.search.trials, 'trial')}", left, groups, fields)
    return search


def _plan_grid(launch: Launch, jobs: JobList, groups: list[range]) -> Grid:
    grid, fields = Grid(launch, jobs), {}
    if limit := plugins.time_limit(launch.hydra):
        fields["Time limit"] = limit
    if grid.finished or grid.continued or grid.others:
        others = f"; {grid.others} that this command does not name stay in the ranking" * bool(grid.others)
        fields["Earlier"] = f"{grid.finished} finished and are skipped, {grid.continued} continue{others}"
    _save_plan(launch, jobs)
    left = [spec.config for _, spec in grid.left]
    print_header(launch, jobs.folder, f"Sweep of {len(launch.jobs)} jobs", left, groups, fields)
    return grid


def _save_plan(launch: Launch, jobs: JobList) -> None:
    jobs.save()
    OmegaConf.save(redact(OmegaConf.to_container(launch.command.root, enum_to_str=True)), jobs.folder.hydra_config)


def _summarise(folder: SweepFolder, config: Config, agent: Agent | None = None) -> SweepSummary:
    from harness.report.page.sweep import write_sweep_report

    summary, console = SweepSummary.read(folder), make_console()
    summary.save()
    write_sweep_report(folder)
    summary.show(console, next_steps(summary, upload_summary(summary, config.wandb, agent)))
    return summary


def _outcome(results: list[JobResult], summary: SweepSummary, *, is_search: bool) -> list[JobResult]:
    """A search expects some trials to fail, and fails only if none has a value."""
    outcome = list(dict.fromkeys(JobResult(each.status, signal=each.signal) for each in results))
    if not is_search:
        return outcome
    has_failed = not summary.rankings and not any(each.signal for each in outcome)
    return [each for each in outcome if each.status != "failed"] + [JobResult("failed")] * has_failed


@contextmanager
def _locked(folder: SweepFolder) -> Iterator[None]:
    if RunFolder(folder.path).is_run:
        raise UserError(f"{folder.path} holds a run. Choose another hydra.sweep.dir.")
    lock.lock(folder.path, "hydra.sweep.dir")
    try:
        yield
    finally:
        lock.unlock(folder.path)

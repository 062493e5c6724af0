"""A sweep's jobs: their numbers, names and folders, which rank 0 keeps in `jobs.json`."""

import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple, Protocol

from harness.config.command import Point
from harness.config.compose import interpolating
from harness.errors import UserError
from harness.io.run_folder import RunRecord
from harness.io.sweep_folder import JobEntry, SweepFolder, key_and_value
from harness.redaction import redact
from harness.report.wandb_agent import Agent
from harness.run.launch import Launch, checked_job
from harness.run.pruning import Cutoffs
from harness.run.spec import JobResult, JobSpec


class Job(NamedTuple):
    """What rank 0 tells a group of ranks, which compose the rest themselves."""

    number: int
    point: Point
    folder: Path
    name: str
    cutoffs: Cutoffs | None = None


class JobSource(Protocol):
    def next_job(self) -> Job | None:
        """None if there is no further job, or none until a running one has ended."""

    def record(self, job: Job, result: JobResult) -> None: ...


class JobList:
    def __init__(self, launch: Launch, folder: SweepFolder, agent: Agent | None) -> None:
        self._launch, self.folder = launch, folder
        self.entries = {entry.job: entry for entry in folder.entries()}
        self.records = self._read_records()
        kind, listed = launch.jobs[0].config.search.kind, folder.read_job_list()
        if self.records and (earlier := listed.get("search", "grid")) != kind:
            raise UserError(f"{folder.path} holds a sweep with search={earlier}. Choose another hydra.sweep.dir.")
        self._facts = {"search": kind, "agent": redact(asdict(agent)) if agent else listed.get("agent")}

    def _read_records(self) -> dict[int, RunRecord]:
        """Of the earlier jobs that have got as far as recording their command."""
        runs = {number: self.folder.job(entry.folder) for number, entry in self.entries.items()}
        opened = {number: RunRecord.open(run.path) for number, run in runs.items() if run.config.exists()}
        return {number: record for number, record in opened.items() if "overrides" in record.metadata}

    def spec(self, point: Point, number: int) -> JobSpec:
        command = self._launch.command
        return checked_job(command, command.config(point, number), self._launch.jobs[0].autoload)

    def add(self, point: Point, number: int, named_by: Iterable[str] | None = None) -> Job:
        """A job that is listed already keeps its folder. `named_by` are overrides, by default the point's."""
        listed = self.entries.get(number)
        inside = listed.folder if listed else self.new_folder(point, number, self.entries)
        self.entries[number] = entry = entry_of(number, named_by or point.values(), inside)
        return Job(number, point, self.folder.path / inside, entry.name)

    def new_folder(self, point: Point, number: int, others: dict[int, JobEntry]) -> str:
        config = self._launch.command.config(point, number)
        with interpolating(config):
            root, inside = Path(config.hydra.sweep.dir).absolute(), os.path.normpath(config.hydra.sweep.subdir)
        if root != self.folder.path:
            raise UserError(
                f"hydra.sweep.dir differs between the jobs ({self.folder.path}, {root}), but a sweep has one folder. "
                "Put the swept keys in hydra.sweep.subdir."
            )
        fix = "Put ${hydra.job.num} in it."
        if inside.startswith("/") or inside.partition("/")[0] in (".", ".."):
            raise UserError(f"hydra.sweep.subdir gives {inside}, which is no folder inside the sweep's. {fix}")
        if redact(inside) != inside:
            raise UserError("hydra.sweep.subdir would put a secret in a folder's name. Use ${hydra.job.num} instead.")
        for other in others.values():
            if f"{inside}/".startswith(f"{other.folder}/") or other.folder.startswith(f"{inside}/"):
                raise UserError(
                    f"hydra.sweep.subdir gives {other.folder} to job {other.job} and {inside} to job {number}, but "
                    f"each job needs a folder of its own. {fix}"
                )
        if self.folder.job(inside).has_results:
            raise UserError(f"{self.folder.path / inside} holds a run that is not of this sweep. Move it away.")
        return inside

    def record_error(self, number: int, error: str | None) -> None:
        if error:
            self.entries[number] = self.entries[number]._replace(error=redact(error))
            self.save()

    def save(self) -> None:
        self.folder.write_job_list(list(self.entries.values()), **self._facts)


def entry_of(number: int, overrides: Iterable[str], folder: str) -> JobEntry:
    shown = redact([each.removeprefix("++") for each in overrides])  # which the user need not have typed
    return JobEntry(number, " ".join(shown) or f"job {number}", folder, dict(map(key_and_value, shown)))

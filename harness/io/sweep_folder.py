"""The layout of a sweep's folder, and the list of its jobs."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from harness.errors import UserError
from harness.io.files import read_json_file, write_atomic
from harness.io.run_folder import RunFolder

FORMAT_VERSION = 1  # of jobs.json


class JobEntry(NamedTuple):
    job: int
    name: str  # the overrides that differ between jobs
    folder: str  # inside the sweep's
    values: dict[str, str]  # of the swept keys, as they were typed
    error: str | None = None  # that the job could not record itself


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.job_list = path / "jobs.json"
        self.hydra_config = path / "multirun.yaml"
        self.study = path / "study.log"
        self.summary = path / "sweep.json"
        self.table = path / "sweep.csv"
        self.submitit = path / ".submitit"
        self.report = path / "report.html"

    @classmethod
    def containing(cls, job: Path) -> "SweepFolder":
        """`job` is the folder of one of its jobs."""
        parents = job.resolve().parents
        return next((each for each in map(cls, parents) if each.job_list.is_file()), cls(parents[0]))

    @property
    def is_sweep(self) -> bool:
        has_own_file = any(path.is_file() for path in (self.job_list, self.hydra_config, self.summary))
        return not RunFolder(self.path).is_run and (has_own_file or self.job("0").is_run)

    def job(self, folder: str) -> RunFolder:
        return RunFolder(self.path / folder)

    def jobs(self) -> list[RunFolder]:
        """Those that have started, in order."""
        return [job for entry in self.entries() if (job := self.job(entry.folder)).is_run]

    def read_job_list(self) -> dict[str, Any]:
        return read_json_file(self.job_list, FORMAT_VERSION) if self.job_list.is_file() else {}

    def write_job_list(self, entries: Sequence[JobEntry], **facts: Any) -> None:
        jobs = [entry._asdict() for entry in sorted(entries, key=lambda entry: entry.job)]
        write_atomic(self.job_list, json.dumps({"version": FORMAT_VERSION, **facts, "jobs": jobs}, indent=2) + "\n")

    def entries(self) -> list[JobEntry]:
        """In order. Without a list, as in version 0.1 or under Hydra's own sweepers, the jobs' records tell."""
        if not self.job_list.is_file():
            return sorted(self._recorded_entries(), key=lambda entry: entry.job) if self.is_sweep else []
        try:
            return [JobEntry(**each) for each in self.read_job_list()["jobs"]]
        except (KeyError, TypeError) as error:
            raise UserError(f"{self.job_list} is damaged ({error!r}). Restore it, or delete it.") from None

    def _recorded_entries(self) -> Iterator[JobEntry]:
        for run in find_runs(self.path):
            metadata = run.read_metadata()
            if (job := metadata.get("sweep")) and not _has_sweep_between(run.path, self.path):
                typed = (each.removeprefix("++") for each in metadata["overrides"])
                values = dict(map(key_and_value, (each for each in typed if f" {each} " in f" {job['name']} ")))
                yield JobEntry(job["job"], job["name"], str(run.path.relative_to(self.path)), values)


def key_and_value(override: str) -> tuple[str, str]:
    key, _, value = override.lstrip("+").partition("=")
    return key, value


def find_runs(folder: Path) -> Iterator[RunFolder]:
    """At any depth, but not inside a run, a hidden folder or a link."""
    for path, folders, _ in os.walk(folder):
        run = RunFolder(Path(path))
        folders[:] = [] if run.is_run else sorted((name for name in folders if name[0] != "."), key=_in_number_order)
        if run.is_run:
            yield run


def _in_number_order(name: str) -> tuple[int, str]:
    return len(name) * name.isdecimal(), name


def _has_sweep_between(job: Path, sweep: Path) -> bool:
    between = (SweepFolder(each) for each in job.parents if each != sweep and each.is_relative_to(sweep))
    return any(each.hydra_config.is_file() for each in between)

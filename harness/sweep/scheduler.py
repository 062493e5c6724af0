"""Gives each group of ranks the next job when it is free. It runs on rank 0."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from harness.errors import UserError
from harness.io.files import read_lines
from harness.io.run_folder import RunFolder
from harness.report.console import make_console
from harness.run.spec import JobResult
from harness.sweep.jobs import Job, JobSource
from harness.sweep.mailbox import Mailbox, Message
from harness.terminal import say, shown_path

_SEVERITY = ("failed", "stopped", "pruned", "finished")
_WARNING = "Warning: "
_KILL_SECONDS = 1.0  # for a kill of the whole launch to reach rank 0, before a job is said to have failed


@dataclass
class _Running:
    job: Job
    results: dict[int, JobResult] = field(default_factory=dict)  # by rank, in order of arrival
    started: float = field(default_factory=time.monotonic)


class Scheduler:
    def __init__(self, source: JobSource, mailbox: Mailbox, groups: list[range], metric: str) -> None:
        self._source, self._mailbox, self._groups, self._metric = source, mailbox, groups, metric
        self._running: dict[range, _Running] = {}
        self._console = make_console()
        self._signal: str | None = None
        self._warned: set[str] = set()
        self.results: list[JobResult] = []
        self.error: UserError | None = None  # that ended the sweep early

    @property
    def is_done(self) -> bool:
        return not self._running

    def dispatch(self) -> None:
        for group in self._groups:
            if group in self._running or self.error or self._signal:
                continue
            job = None
            with self._ending_on_error():
                job = self._source.next_job()
            if job is None:
                return
            self._running[group] = _Running(job)
            if len(self._groups) == 1:
                self._console.print(f"\nJob {job.number}: {job.name}", style="bold")
            else:
                self._console.print(f"Job {job.number} starts on {_ranks(group)}: {job.name}", style="dim")
            content = job._asdict() | {"folder": str(job.folder), "group": [group.start, group.stop]}
            for rank in group:
                self._mailbox.send(rank, "job", **content, is_alone=len(self._groups) == 1)

    def handle(self, message: Message) -> None:
        """A rank's job has ended, or the rank has received a stop signal."""
        result, rank = JobResult(*message["result"]), message["from"]
        group = next((each for each in self._running if rank in each), range(0))
        if result.signal and not self._signal:
            self._signal = result.signal
            self.results.append(JobResult("stopped", signal=result.signal))
            for other in (each for ranks in self._running if ranks != group for each in ranks):
                self._mailbox.send(other, "stop")
        if message["kind"] != "ended":
            return
        running = self._running[group]
        running.results[rank] = result._replace(error=result.error and f"rank {rank - group.start} {result.error}")
        if result.status == "failed" or result.error:
            for peer in set(group) - running.results.keys():
                self._mailbox.send(peer, "peer failed", number=running.job.number)
        if len(running.results) == len(group):
            with self._ending_on_error():
                self._conclude(self._running.pop(group))
            self.dispatch()

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        """No further job starts, but those under way finish."""
        try:
            yield
        except UserError as error:
            self.error = error
        except OSError as error:
            self.error = UserError(f"The sweep cannot keep its records: {error}. Fix that, and run it again.")

    def _conclude(self, running: _Running) -> None:
        job, results = running.job, list(running.results.values())
        result = min(results, key=lambda each: _SEVERITY.index(each.status))
        run = RunFolder(job.folder)
        metadata = run.read_metadata() if run.is_run else {}
        died = next(filter(None, (each.error for each in results)), None) if result.status == "failed" else None
        if died:
            time.sleep(_KILL_SECONDS)
        unrecorded = None if metadata.get("error") else died
        self.results.append(result := result._replace(error=unrecorded, signal=self._signal))
        self._source.record(job, result)
        if len(self._groups) == 1:
            if unrecorded:
                say(f"Error: {unrecorded}.")
            return
        why = metadata.get("error") or unrecorded or metadata.get("stopped_by")
        detail = f"{self._metric} {result.quality:.4f}" if result.quality is not None else why
        verb = f"was {result.status}" if result.status in ("pruned", "stopped") else result.status
        line = f"Job {job.number} {verb} after {time.monotonic() - running.started:.0f} s"
        where = f" See {shown_path(run.logs)}." * (result.status == "failed" and run.logs.is_dir())
        self._console.print(f"{line}: {detail.rstrip('.')}.{where}" if detail else f"{line}.{where}")
        for printed in read_lines(run.console_log) if run.console_log.is_file() else ():
            if printed.startswith(_WARNING) and printed not in self._warned:  # most jobs have the same ones
                self._warned.add(printed)
                say(f"Warning from job {job.number}: {printed.removeprefix(_WARNING).rstrip()}")


def _ranks(group: range) -> str:
    return f"rank {group[0]}" if len(group) == 1 else f"ranks {group[0]} to {group[-1]}"

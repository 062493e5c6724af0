"""A sweep's jobs, ranked by each loss's own quality metric. Reads only the jobs' folders, and imports no torch."""

import json
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from harness.errors import UserError, listed
from harness.intervals import student_95
from harness.io.files import write_atomic
from harness.io.run_folder import RunRecord
from harness.io.spreadsheets import write_csv
from harness.io.sweep_folder import JobEntry, SweepFolder
from harness.redaction import HIDDEN
from harness.report.console import show_fields
from harness.terminal import command_line, shown_path

FORMAT_VERSION = 1
_COLUMNS = ("metric", "rank", "name", "mean", "spread", "seeds", "jobs", "margin", "tied_with")

Row = dict[str, Any]


@dataclass(frozen=True)
class SweepSummary:
    folder: SweepFolder
    jobs: list[Row]

    @classmethod
    def read(cls, folder: SweepFolder) -> "SweepSummary":
        jobs = (_job(entry, folder) for entry in folder.entries())
        return cls(folder, [job for job in jobs if job])

    def job(self, number: int) -> Row:
        return next(job for job in self.jobs if job["job"] == number)

    def best_jobs(self) -> list[Path]:
        """The seeds of the best setting, the best first."""
        if not self.rankings:
            raise UserError(
                f"No job of the sweep {shown_path(self.folder.path)} has a result yet. Name one of its jobs."
            )
        best = [self._best_of(ranking) for ranking in self.rankings]
        if len(best) > 1:
            each = (f"{shown_path(jobs[0])} by {one['metric']}" for jobs, one in zip(best, self.rankings, strict=True))
            raise UserError(f"The sweep's jobs are ranked by several metrics. Name one of the best: {listed(each)}.")
        return best[0]

    def _best_of(self, ranking: Row) -> list[Path]:
        jobs = map(self.job, ranking["rows"][0]["jobs"])
        ranked = sorted(jobs, key=lambda job: job["value"], reverse=ranking["higher_is_better"])
        return [self.folder.job(folder_of(job)).path for job in ranked]

    @cached_property
    def rankings(self) -> list[Row]:
        """One per metric. Jobs that differ only in `seed` share a row; its spread is their standard deviation."""
        seeds: defaultdict[tuple[str, bool], defaultdict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
        seen = Counter[str]()
        for job in self.jobs:
            seen[job["name"]] += 1
            if job["value"] is not None:
                setting = " ".join(part for part in job["name"].split(" ") if not part.startswith("seed="))
                if HIDDEN in setting:  # the jobs differ in a value that is not recorded
                    setting += f" ({seen[job['name']]})"
                metric = measure(job["metric"], job["loss"])
                seeds[metric, job["higher_is_better"]][setting or "all seeds"].append(job)
        return [
            {
                "metric": metric,
                "higher_is_better": higher,
                "rows": _with_ties(sorted(map(_over_seeds, rows.items()), key=lambda row: row["mean"], reverse=higher)),
            }
            for (metric, higher), rows in seeds.items()
        ]

    def save(self) -> None:
        self.folder.path.mkdir(parents=True, exist_ok=True)
        summary = {"version": FORMAT_VERSION, "jobs": self.jobs, "rankings": self.rankings}
        write_atomic(self.folder.summary, json.dumps(summary, indent=2) + "\n")
        write_csv(self.folder.table, _COLUMNS, ([row[column] for column in _COLUMNS] for row in self.flat()))

    def show(self, console: Console, next_steps: Mapping[str, str] | None = None) -> None:
        for ranking in self.rankings:
            better = "higher" if ranking["higher_is_better"] else "lower"
            console.print(f"\nRanked by {ranking['metric']} ({better} is better)", style="bold")
            table = Table(box=None, padding=(0, 0, 0, 2))
            for heading in ("#", "Setting", "Mean", "95%", "Spread", "Seeds", "Jobs"):
                is_text = heading in ("Setting", "Jobs")
                table.add_column(heading, justify="left" if is_text else "right", overflow="fold")
            for position, row in enumerate(ranking["rows"], start=1):
                spread = "-" if row["spread"] is None else f"{row['spread']:.4f}"
                cells = f"{row['mean']:.4f}", "-" if row["margin"] is None else f"±{row['margin']:.4f}", spread
                table.add_row(str(position), row["name"], *cells, str(row["seeds"]), _listed(row))
            console.print(table)
            for position, row in enumerate(ranking["rows"], start=1):
                if row["tied_with"]:
                    console.print(f"  #{position} cannot be told from {listed(f'#{n}' for n in row['tied_with'])}.")
        console.print()
        if pruned := [str(job["job"]) for job in self.jobs if job["status"] == "pruned"]:
            console.print(f"Pruned: {listed(pruned)}.")
        for job in self.jobs:
            if job["value"] is None and job["status"] != "pruned":
                words = {"finished": f"has no {job['metric']}", "running": "is still running", "killed": "was killed"}
                why = words.get(job["status"], job["status"])
                ending = f": {job['error']}" if job["error"] else "."
                console.print(f"Job {job['job']} ({job['name']}) {why}{ending}")
        files = {"Best job": self.best_jobs()[0]} if len(self.rankings) == 1 else {}
        files |= {"Table": self.folder.table, "Report": self.folder.report}
        fields = {name: command_line(path) for name, path in files.items() if path.exists()}
        show_fields(console, {**fields, **(next_steps or {})})

    def flat(self) -> list[Row]:
        return [
            {
                "metric": ranking["metric"],
                "rank": position,
                **row,
                "jobs": _listed(row),
                "tied_with": _listed(row, "tied_with"),
            }
            for ranking in self.rankings
            for position, row in enumerate(ranking["rows"], start=1)
        ]


def run_or_best_job(path: Path) -> Path:
    return runs_or_best_jobs(path)[0]


def runs_or_best_jobs(path: Path) -> list[Path]:
    """`path` itself, unless it is a sweep."""
    sweep = SweepFolder(path.expanduser())
    return SweepSummary.read(sweep).best_jobs() if sweep.is_sweep else [path]


def measure(metric: str, loss: str) -> str:
    """Runs with the same measure can be compared. eval/loss means something else for each loss."""
    return f"{metric} of {loss}" if metric == "eval/loss" else metric


def folder_of(job: Row) -> str:
    return job.get("folder", str(job["job"]))  # which version 0.1 did not record


def quality_of(record: RunRecord) -> Row:
    """The loss's own metric at the end of a finished run, and the margin of its 95% interval if the loss logs one."""
    quality = record.metadata.get("quality", {"metric": None, "higher_is_better": None})
    last = record.folder.last_metrics() if record.status == "finished" else {}
    value, high = last.get(quality["metric"]), last.get(f"{quality['metric']}_high")
    return {**quality, "value": value, "margin": None if value is None or high is None else high - value}


def _job(entry: JobEntry, sweep: SweepFolder) -> Row | None:
    """None if it has not started."""
    row, run = entry._asdict(), sweep.job(entry.folder)
    if not (run.is_run and run.config.exists()):
        unknown = dict.fromkeys(("loss", "metric", "higher_is_better", "value", "margin"))
        return {**row, **unknown, "status": "failed"} if entry.error else None
    record = RunRecord.open(run.path)
    error = record.metadata.get("error") or (entry.error if record.status == "killed" else None)
    return {
        **row,
        "loss": record.settings["loss"]["name"],
        "status": record.status,
        **quality_of(record),
        "error": error,
    }


def _over_seeds(setting: tuple[str, list[Row]]) -> Row:
    name, jobs = setting
    values = list({job["name"]: job["value"] for job in jobs}.values())  # Hydra's sweepers may repeat a point
    spread = statistics.stdev(values) if len(values) > 1 else None
    # Of the mean's 95% interval. Seeds share their held-out data, so more of them do not narrow its part.
    parts = [] if spread is None else [student_95(len(values) - 1) * spread / math.sqrt(len(values))]
    if of_data := [job["margin"] for job in jobs if job["margin"] is not None]:
        parts.append(statistics.fmean(of_data))
    row = {"name": name, "mean": statistics.fmean(values), "spread": spread, "seeds": len(values)}
    return row | {"jobs": [job["job"] for job in jobs], "margin": math.hypot(*parts) if parts else None}


def _with_ties(rows: list[Row]) -> list[Row]:
    """Adds the ranks of the later rows that a row does not lead by more than their margins allow."""

    def is_tied(one: Row, other: Row) -> bool:
        margins = [row["margin"] for row in (one, other) if row["margin"] is not None]
        return abs(one["mean"] - other["mean"]) <= math.hypot(*margins)

    return [
        row | {"tied_with": [later for later, other in enumerate(rows[rank:], start=rank + 1) if is_tied(row, other)]}
        for rank, row in enumerate(rows, start=1)
    ]


def _listed(row: Row, key: str = "jobs") -> str:
    return " ".join(map(str, row[key]))

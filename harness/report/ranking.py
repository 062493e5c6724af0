"""A sweep's jobs, ranked by each loss's own quality metric. Reads only the jobs' folders, and imports no torch."""

import csv
import json
import math
import secrets
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.table import Table

from harness.engine.observer import StepRecord
from harness.intervals import student_95
from harness.io.run_folder import RunRecord, SweepFolder
from harness.redaction import HIDDEN
from harness.report.config import WandbConfig
from harness.report.console import show_fields
from harness.report.wandb_run import Identity, WandbRun, choose_mode
from harness.terminal import command_line

FORMAT_VERSION = 1
_COLUMNS = ("metric", "rank", "name", "mean", "spread", "seeds", "jobs", "margin", "tied_with")

Row = dict[str, Any]


@dataclass(frozen=True)
class SweepSummary:
    folder: SweepFolder
    jobs: list[Row]

    @classmethod
    def read(cls, folder: SweepFolder) -> "SweepSummary":
        records = [RunRecord.open(job.path) for job in folder.jobs() if job.config.exists()]
        jobs = [_job(record) for record in records if record.metadata.get("sweep")]
        return cls(folder, sorted(jobs, key=lambda job: job["job"]))

    @property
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
                # eval/loss is not comparable between losses, so each loss gets its own ranking.
                metric = f"{job['metric']} of {job['loss']}" if job["metric"] == "eval/loss" else job["metric"]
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
        self.folder.summary.write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
        with self.folder.table.open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.writer(file)
            writer.writerow(_COLUMNS)
            writer.writerows([_escape_formula(row[column]) for column in _COLUMNS] for row in self._flat())

    def show(self, console: Console) -> None:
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
                    console.print(
                        f"  #{position} cannot be told from {', '.join(f'#{each}' for each in row['tied_with'])}."
                    )
        console.print()
        for job in self.jobs:
            if job["value"] is None:
                words = {"finished": f"has no {job['metric']}", "running": "is still running", "killed": "was killed"}
                why = words.get(job["status"], job["status"])
                ending = f": {job['error']}" if job["error"] else "."
                console.print(f"Job {job['job']} ({job['name']}) {why}{ending}")
        files = {"Table": self.folder.table, "Report": self.folder.report}
        show_fields(console, {name: command_line(path) for name, path in files.items() if path.exists()})

    def upload(self, config: WandbConfig) -> WandbRun | None:
        """Send the tables to W&B as an extra run in the sweep's group. A later summary replaces it."""
        if (mode := choose_mode(config)) == "disabled" or not self.jobs:
            return None
        first = self.folder.jobs()[0].read_metadata().get("wandb_id") or secrets.token_hex(6)
        identity = Identity(f"{first}s", "summary", self.folder.path.resolve().name, "summary", {})
        with WandbRun(config, mode, self.folder.path, identity, record_command=False) as run:
            run.on_step(StepRecord(tables={"sweep/ranking": self._flat(), "sweep/jobs": self.jobs}))
        return run

    def _flat(self) -> list[Row]:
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


def _job(record: RunRecord) -> Row:
    quality = record.metadata["quality"]
    last = record.folder.last_metrics() if record.status == "finished" else {}
    value, high = last.get(quality["metric"]), last.get(f"{quality['metric']}_high")
    return {
        **record.metadata["sweep"],
        "loss": record.settings["loss"]["name"],
        "status": record.status,
        **quality,
        "value": value,
        "margin": None if value is None or high is None else high - value,
        "error": record.metadata.get("error"),
    }


def _over_seeds(setting: tuple[str, list[Row]]) -> Row:
    name, jobs = setting
    values = [job["value"] for job in jobs]
    spread = statistics.stdev(values) if len(values) > 1 else None
    # Of the mean's 95% interval. Seeds share their held-out data, so more of them do not narrow its part.
    parts = [] if spread is None else [student_95(len(jobs) - 1) * spread / math.sqrt(len(jobs))]
    if of_data := [job["margin"] for job in jobs if job["margin"] is not None]:
        parts.append(statistics.fmean(of_data))
    row = {"name": name, "mean": statistics.fmean(values), "spread": spread, "seeds": len(jobs)}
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


def _escape_formula(cell: Any) -> Any:
    """Escape text such as `+loss.beta=1`, which a spreadsheet would read as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell

"""Every report again, from the recorded files alone."""

from collections.abc import Iterator
from pathlib import Path

from harness.diag.deps.analysis import DOCUMENT
from harness.diag.files import rank_folders
from harness.diag.scopes.analysis import RECORDS
from harness.diag.stragglers.timings import TIMINGS, rebuild_reports
from harness.errors import UserError
from harness.report.page.deps import publish_graph
from harness.report.page.evidence import Evidence, Problems
from harness.report.page.run import write_from
from harness.report.page.scopes import publish_scopes
from harness.report.page.sweep import write_sweep_report
from harness.report.page.verdicts import silent_diagnostics
from harness.report.ranking import SweepSummary


class Rebuild:
    """A file that cannot be made goes into `problems`, and does not stop the others."""

    def __init__(self) -> None:
        self.problems = Problems()
        self.silent: list[str] = []  # diagnostics that were enabled but left nothing

    def everything(self, folder: Path) -> Iterator[Path]:
        """Yields each report once it is written."""
        jobs = [path.parent for path in folder.glob("*/run.json") if path.parent.name.isdecimal()]
        if (folder / "run.json").is_file():
            yield from self._run(folder)
        elif jobs or (folder / "sweep.json").is_file():
            for job in sorted(jobs, key=lambda job: int(job.name)):
                yield from self._run(job)
            with self.problems.reading(folder / "sweep.json"):
                if (summary := SweepSummary.read(folder)).jobs:  # a launch that was killed wrote none
                    summary.save()
                yield write_sweep_report(folder)
        else:
            inner = max(folder.glob("*/run.json"), default=None) or max(folder.glob("*/*/run.json"), default=None)
            cure = f"Did you mean {inner.parent}?" if inner else "Name the folder that training printed."
            raise UserError(f"{folder} is neither a run nor a sweep: it has no run.json or sweep.json. {cure}")

    def _run(self, folder: Path) -> Iterator[Path]:
        diag = folder / "diag"
        if (diag / TIMINGS).exists():
            with self.problems.reading(diag / TIMINGS):
                yield rebuild_reports(diag)
        for own in rank_folders(diag).values():
            for name, publish in ((DOCUMENT, publish_graph), (RECORDS, publish_scopes)):
                if (own / name).exists():
                    with self.problems.reading(own / name):
                        yield from publish(own).pages.values()
        with self.problems.reading(folder / "run.json"):
            yield write_from(run := Evidence(folder))
            self.problems.found += run.problems.found
            self.silent += [f"{name} was enabled in {folder} but produced nothing." for name in silent_diagnostics(run)]

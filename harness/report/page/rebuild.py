"""`harness report`: rebuilds every report from the recorded files."""

from collections.abc import Iterator
from pathlib import Path

from harness.diag.stragglers.timings import rebuild_reports
from harness.errors import UserError
from harness.io.run_folder import RunFolder
from harness.io.sweep_folder import SweepFolder
from harness.report.page.deps import publish_graph
from harness.report.page.run import write_from
from harness.report.page.run_data import Problems, RunData
from harness.report.page.scopes import publish_scopes
from harness.report.page.sweep import write_sweep_report
from harness.report.page.verdicts import silent_diagnostics
from harness.report.ranking import SweepSummary


class Rebuild:
    """An error in one report is added to `problems`, and the others are still written."""

    def __init__(self) -> None:
        self.problems = Problems()
        self.runs: list[Path] = []  # those whose page was written
        self.silent: list[str] = []  # warnings about diagnostics that were enabled but wrote nothing

    def everything(self, path: Path) -> Iterator[Path]:
        """Yields each report once it is written."""
        run, sweep = RunFolder(path), SweepFolder(path)
        if run.is_run:
            yield from self._run(run)
        elif sweep.is_sweep:
            for job in self.problems.read(sweep.job_list, sweep.jobs, []):
                yield from self._run(job)
            with self.problems.reading(sweep.summary):
                if (summary := SweepSummary.read(sweep)).jobs:  # a launch that was killed wrote none
                    summary.save()
                yield write_sweep_report(sweep)
        else:
            raise UserError(
                f"{path} is neither a run nor a sweep: it has no run.json or sweep.json. {run.suggestion()}"
            )

    def _run(self, folder: RunFolder) -> Iterator[Path]:
        if folder.diag.timings.exists():
            with self.problems.reading(folder.diag.timings):
                yield rebuild_reports(folder.diag)
        for rank in folder.diag.ranks().values():
            for recorded, publish in ((rank.deps, publish_graph), (rank.scope_stats, publish_scopes)):
                if recorded.exists():
                    with self.problems.reading(recorded):
                        yield from publish(rank).pages.values()
        with self.problems.reading(folder.run_json):
            yield write_from(run := RunData(folder))
            self.runs.append(folder.path)
            self.problems.found += run.problems.found
            silent = silent_diagnostics(run)
            self.silent += [f"{name} was enabled in {folder.path} but produced nothing." for name in silent]

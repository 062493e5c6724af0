import io

import pytest
from rich.console import Console

from harness.io.sweep_folder import SweepFolder
from harness.report.page.sweep import write_sweep_report
from harness.report.ranking import SweepSummary


def summary(folder, *results):
    """Each result is a job's name, its value, and the margin of its own interval."""
    shared = {"loss": "dspark", "status": "finished", "metric": "eval/score", "higher_is_better": True, "error": None}
    keys = ("name", "value", "margin")
    jobs = [{"job": job, **dict(zip(keys, result, strict=True)), **shared} for job, result in enumerate(results)]
    return SweepSummary(SweepFolder(folder), jobs)


def test_a_ranking_says_which_rows_it_cannot_tell_apart(tmp_path):
    found = summary(tmp_path, ("a=1", 1.5, 0.03), ("a=2", 2.0, 0.04), ("a=3", 1.96, 0.03), ("a=4", 1.94, 0.03))
    assert [row["tied_with"] for row in found.rankings[0]["rows"]] == [[2], [3], [], []]
    found.save()
    found.show(Console(file=(printed := io.StringIO())))
    assert "#1 cannot be told from #2." in printed.getvalue()
    assert "No clear winner: a=2 leads." in write_sweep_report(found.folder).read_text()


def test_seeds_and_prompts_both_widen_the_margin(tmp_path):
    seeds = [(f"a=1 seed={seed}", value, 0.3) for seed, value in enumerate([1.9, 2.0, 2.1])]
    several, alone = summary(tmp_path, *seeds, ("a=2 seed=0", 1.0, None)).rankings[0]["rows"]
    assert several["margin"] == pytest.approx((0.3**2 + 4.303**2 * 0.01 / 3) ** 0.5)
    assert (several["tied_with"], alone["margin"]) == ([], None)

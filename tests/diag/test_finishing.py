"""However a run ends, and whichever diagnostic fails, the others finish."""

import gc
import json
import sys

import pytest
import torch
from torch import nn

from harness.cli import report
from harness.diag.deps import analysis as deps
from harness.diag.diagnostic import Diagnostic, DiagnosticContext
from harness.diag.profiler import Profiler
from harness.diag.sync_gc import SyncedGc
from harness.distributed.world import World
from harness.io.run_folder import DiagDir, RankDir
from harness.trace import scope
from tests.diag.toy import dep_gen, run_steps, scope_stats, train_once
from tests.support.launch import TRAIN, read_lines, run

PAGES = ("deps.html", "deps.txt", "scope_stats.html")


def planted(*_):
    raise OSError("planted in a diagnostic")


@pytest.mark.parametrize("ending", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("hook", ["start", "observe", "finish"])
def test_a_failing_diagnostic_hides_no_error_and_stops_no_other(tmp_path, caplog, hook, ending):
    model, failing = nn.Linear(2, 2), Diagnostic(DiagnosticContext(World(), DiagDir(tmp_path)))
    failing.name, steps = "Mine", []
    setattr(failing, hook, planted)

    def work():
        with scope("forward"):
            steps.append(model(torch.ones(2)))
            if len(steps) == 2:
                raise ending

    with pytest.raises(ending):
        run_steps([*dep_gen(tmp_path, model, step=2), failing], work, steps=3)
    assert caplog.text.count("Mine failed on rank 0 and is now disabled: OSError: planted in a diagnostic") == 1
    graph = deps.load(RankDir(tmp_path / "rank0"))
    assert (graph.document["complete"], graph.tasks[-1]["op"]) == (False, "aten.addmm")


def test_a_recorder_that_fails_inside_an_operator_does_not_fail_the_step(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("harness.diag.deps.graph.GraphBuilder.after", planted)
    model = nn.Linear(2, 2)
    run_steps([*scope_stats(tmp_path, model), *dep_gen(tmp_path, model)], lambda: train_once(model, torch.ones(2)), 2)
    assert "dep-gen failed on rank 0" in caplog.text
    assert [(tmp_path / "rank0" / name).exists() for name in PAGES] == [False, False, True]


def test_a_diagnostic_whose_step_came_before_a_resume_says_so_by_name(tmp_path, caplog):
    model = nn.Identity()
    late = [
        *scope_stats(tmp_path, model, (7, 8), done=10),
        *dep_gen(tmp_path, model, 9, done=10),
        Profiler(DiagnosticContext(World(), DiagDir(tmp_path), done=10), [5]),
    ]
    run_steps(late, lambda: None, steps=2, done=10)
    assert [problem["message"].partition(", but")[0] for problem in read_lines(tmp_path / "rank0/problems.jsonl")] == [
        "The profiler was enabled but produced nothing: diag.profiler.steps=[5]",
        "dep-gen was enabled but produced nothing: diag.dep_gen.step=9",
        "scope-stats was enabled but produced nothing: diag.scope_stats.steps=[7,8]",
    ]
    assert caplog.text.count("this launch completed steps 11 to 12") == 3


def test_the_profiler_traces_only_the_chosen_steps_with_our_scopes(tmp_path):
    model = nn.Linear(2, 2)
    records = run_steps(
        [Profiler(DiagnosticContext(World(), DiagDir(tmp_path)), [2])],
        lambda: train_once(model, torch.ones(2)),
        steps=3,
    )
    (trace,) = (tmp_path / "rank0").iterdir()
    names = [event["name"] for event in json.loads(trace.read_text())["traceEvents"]]
    assert (trace.name, names.count("forward"), names.count("aten::addmm")) == ("profile_step2.json", 1, 1)
    assert [bool(record.tables) for record in records] == [False, True, False]


def test_synchronised_collection_happens_only_between_its_steps(tmp_path):
    freed, seen = [], []

    class Cycle:
        def __del__(self):
            freed.append(None)

    def work():
        for _ in range(5000):
            cycle = Cycle()
            cycle.itself = cycle
        seen.append(len(freed))

    records = run_steps([SyncedGc(DiagnosticContext(World(), DiagDir(tmp_path)), every=2)], work, steps=3)
    assert seen == [0, 0, 10_000]
    assert ["time/gc" in record.numbers for record in records] == [False, True, False]
    assert (gc.isenabled(), gc.get_freeze_count()) == (True, 0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["crash", "kill"])
def test_reports_outlive_a_real_run_and_are_rebuilt_from_its_files(tmp_path, capsys, kind):
    settings = ["model=tiny", "diag=full", "diag.straggler.interval=6", "diag.profiler.enabled=true"]
    drill = ["diag.profiler.steps=[9]", f"diag.fault.kind={kind}", "diag.fault.step=7", "wandb.mode=disabled"]
    done = run([sys.executable, TRAIN, *settings, *drill, f"hydra.run.dir='{tmp_path}'"], check=False)
    assert done.returncode
    own = tmp_path / "diag" / "rank0"
    made = {path: path.read_text() for path in [tmp_path / "diag/stragglers.jsonl", *(own / name for name in PAGES)]}
    if kind == "crash":
        assert "crash injected by diag.fault.kind=crash" in done.stderr
        assert "produced nothing" not in done.stderr
        assert "ended with InjectedError at step 7" in made[own / "scope_stats.html"]
        assert "Failed after step 6." in (tmp_path / "report.html").read_text()
    else:
        del made[own / "scope_stats.html"]  # written before the kill, so the rebuilt page differs

    for path in made:
        path.unlink()
    report.main([str(tmp_path)])
    assert {path: path.read_text() for path in made} == made
    assert "produced nothing" not in capsys.readouterr().out
    assert "at step 7, in step" in (tmp_path / "report.html").read_text()

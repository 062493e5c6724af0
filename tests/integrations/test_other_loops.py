"""The diagnostics in other people's training loops, on two real ranks."""

import json

import pytest

from harness.diag.deps import analysis as deps
from harness.diag.scopes import analysis as scopes
from harness.errors import UserError
from harness.integrations.loop import LoopDiagnostics
from harness.integrations.transformers import LockstepCallback
from harness.io.run_folder import RankDir
from tests.support.launch import environment, read_lines, run, torchrun_command, wandb_records
from tests.support.peers import installed_peers

pytestmark = pytest.mark.slow  # each launch imports transformers' Trainer


def launch(folder, *names, paths=(), check=True):
    env = environment(*paths, WANDB_MODE="offline", WANDB_DIR=str(folder))
    command = torchrun_command(2, "-m", "tests.integrations.worker", folder, *names)
    return run(command, cwd=folder, env=env, check=check)


def named(folder):
    reports = read_lines(folder / "stragglers.jsonl")
    return [[(each["rank"], each["cause"]) for each in report["stragglers"]] for report in reports]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    launch(folder := tmp_path_factory.mktemp("loops"), "data", "device", "resumed", "loop-ddp", "loop-fsdp")
    return folder


@pytest.mark.parametrize("cause", ["data", "device"])
def test_a_trainer_with_accumulation_names_the_rank_and_the_cause(root, cause):
    assert named(root / cause) == [[], [(1, cause)]]
    report = read_lines(root / cause / "stragglers.jsonl")[-1]
    assert report["stragglers"][0]["excess_ms"] == pytest.approx(80, abs=25)
    assert (report["steps"], [row["work"] for row in report["ranks"]]) == (10, [32, 32])


def test_the_reports_go_to_the_trainers_wandb_run(root):
    _, records = wandb_records(root)
    rows = [record["history"]["item"] for record in records if "history" in record]
    logged = [(row["train/global_step"], row["stragglers/confirmed"]) for row in rows if "stragglers/confirmed" in row]
    assert (logged, any("train/loss" in row for row in rows)) == ([(10, 0), (20, 1)], True)
    assert [record["alert"]["title"][:17] for record in records if "alert" in record] == ["Straggler: rank 1"]


def test_a_resumed_trainer_reports_no_step_twice(root):
    reports = read_lines(root / "resumed/stragglers.jsonl")
    assert [(each["step"], each["steps"]) for each in reports] == [(10, 9), (20, 4)]


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_a_plain_loop_gets_stragglers_dep_gen_and_scope_stats(root, layout):
    folder = root / f"loop-{layout}"
    assert named(folder) == [[], [(1, "device")]]
    graph, (sample,) = deps.load(RankDir(folder / "rank1")), scopes.load(RankDir(folder / "rank1")).samples
    assert (graph.agreement.same, graph.document["parameters_without_gradient"]) == (True, [])
    assert {"forward", "backward", "optimizer"} <= sample.root.children.keys()
    assert sorted(path.name for path in (folder / "rank0").glob("*.html")) == ["deps.html", "scope_stats.html"]


def test_trl_whose_loss_gathers_metrics_in_the_forward_pass(tmp_path):
    launch(tmp_path, "trl-data", "trl-device", paths=[installed_peers()])
    assert [named(tmp_path / f"trl-{cause}")[-1] for cause in ("data", "device")] == [[(1, "data")], [(1, "device")]]


def test_the_watchdog_ends_a_hung_trainer_and_names_the_line(tmp_path):
    done = launch(tmp_path, "hang", check=False)
    report = json.loads((tmp_path / "hang/hang_report.json").read_text())
    assert (done.returncode, report["culprits"], report["ranks"][1]["step"]) == (1, [1], 3)
    assert "worker.py" in report["verdict"]
    assert done.stderr.count(f"Error: {report['verdict']}") == 1


def test_the_watchdog_leaves_a_process_alone_once_train_has_raised(tmp_path):
    launch(tmp_path, "raises")
    assert not (tmp_path / "raises/hang_report.json").exists()


def test_mistakes_are_named_before_training(tmp_path):
    with pytest.raises(UserError, match="Did you mean interval"):
        LockstepCallback(tmp_path, intervall=2)
    with pytest.raises(UserError, match="action=rebalance needs Lockstep's own loop"):
        LockstepCallback(tmp_path, action="rebalance")
    with pytest.raises(UserError, match="timeout=0 is not valid"):
        LoopDiagnostics(tmp_path, timeout=0)
    with pytest.raises(UserError, match="Give LoopDiagnostics one"), LoopDiagnostics(tmp_path, dep_gen_step=1):
        pass

"""The diagnostics on real gloo ranks, under DDP and FSDP."""

import json

import pytest

from harness.diag.deps import analysis as deps
from harness.diag.phases.read import read_log
from harness.diag.phases.summary import Options, summarise
from harness.diag.scopes import analysis as scopes
from harness.io.run_folder import RankDir
from tests.diag.toy import reachable
from tests.support.launch import ROOT, read_lines, run_ranks

LAYOUTS = ("ddp", "fsdp")
LOSSES = sorted(path.stem for path in (ROOT / "conf" / "loss").glob("*.yaml"))
DRILLS = {"device": 60, "data": 60, "gc": 60, "work": 1.5}  # the worker simulates these seconds without sleeping


def launch(folder, scenarios):
    (folder / "scenarios.json").write_text(json.dumps(scenarios))
    run_ranks(2, "-m", "tests.diag.worker", folder)
    return folder


def watched_and_not(loss, layout):
    common = [f"loss={loss}", f"parallel={layout}", "train.steps=5", "loader.batch_size=4", "loader.micro_batch_size=1"]
    everything = ["diag=full", "diag.gc.every=2", "diag.straggler.interval=5", "diag.straggler.warmup=0"]
    return {f"{loss}-{layout}": [*common, *everything], f"{loss}-{layout}-minimal": [*common, "diag=minimal"]}


def result(folder):
    return json.loads((folder / "result.json").read_text())


def assert_only_watched(root, name):
    watched, alone = result(root / name), result(root / f"{name}-minimal")
    assert watched["weights"] == alone["weights"]
    assert [step["pages"] for step in watched["steps"] if step["pages"]] == [
        ["diag/scope_stats"],
        ["diag/dep_gen"],
        ["diag/scope_stats"],
    ]
    assert not any((root / name).glob("diag/*/problems.jsonl"))
    assert not (root / f"{name}-minimal" / "diag").exists()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    broken = ["loss=sft", "diag=full", "train.steps=6", "diag.straggler.interval=2"]
    scenarios = {**watched_and_not("sft", "ddp"), **watched_and_not("sft", "fsdp"), "broken": broken, "own": None}
    return launch(tmp_path_factory.mktemp("ranks"), scenarios)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_watching_leaves_the_weights_bit_identical(root, layout):
    assert_only_watched(root, f"sft-{layout}")


@pytest.mark.parametrize(("layout", "reduction"), [("ddp", "allreduce"), ("fsdp", "reduce_scatter")])
def test_a_gradient_reaches_the_update_through_the_collective(root, layout, reduction):
    graph = deps.load(RankDir(root / f"sft-{layout}" / "diag" / "rank1"))
    backward = [task for task in graph.tasks if task["phase"] == "backward"]
    gradient = next(task["task_id"] for task in backward if task["op"] == "aten.mm" and "mlp" in task["module"])
    collectives = [task["task_id"] for task in backward if reduction in task["op"]]
    (update, *_) = [task["task_id"] for task in graph.tasks if "adamw" in task["op"]]
    paths = reachable(graph.reduced)
    assert any({(gradient, each), (each, update)} <= paths for each in collectives)
    assert all(graph.tasks[each]["args"][0]["direction"] == "inout" for each in collectives)
    assert (graph.agreement.same, graph.document["parameters_without_gradient"]) == (True, [])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_steady_step_ends_with_the_memory_it_began_with(root, layout):
    first, steady = scopes.load(RankDir(root / f"sft-{layout}" / "diag" / "rank0")).samples
    assert first.root.children["optimizer"].allocated > steady.root.children["optimizer"].allocated
    assert abs(steady.root.live_at_exit - steady.base) < 0.1 * steady.root.rise


def test_traced_steps_are_left_out_of_every_timing(root):
    run_folder = root / "sft-ddp"
    rated = ["throughput/tokens_per_second" in step["numbers"] for step in result(run_folder)["steps"]]
    assert rated == [False, True, False, False, True]
    assert [report["steps"] for report in read_lines(run_folder / "diag" / "stragglers.jsonl")] == [2]
    facts = summarise(read_log(run_folder), Options()).facts
    assert (facts["groups"], facts["traced"], facts["warm"]) == (10, 6, 4)


def test_diagnostics_that_fail_on_one_rank_do_not_hang_the_others(root):
    assert len(result(root / "broken")["steps"]) == 6
    failed = [problem["diagnostic"] for problem in read_lines(root / "broken" / "diag" / "rank1" / "problems.jsonl")]
    assert failed == ["The straggler detector", "The memory monitor", "dep-gen"]
    assert deps.load(RankDir(root / "broken" / "diag" / "rank0")).agreement.same is None


def test_a_users_own_loop_names_the_rank_and_the_function(root):
    first, second = read_lines(root / "own" / "stragglers.jsonl")
    named = [(each["rank"], each["cause"], each["section"]) for each in second["stragglers"]]
    assert (first["stragglers"], named) == ([], [(1, "device", "augment")])
    assert second["ranks"][0]["wait_ms"] > second["ranks"][0]["compute_ms"]


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_diagnostics_leave_the_weights_unchanged_for_every_loss(tmp_path, layout):
    others = [loss for loss in LOSSES if loss != "sft"]
    launch(tmp_path, {name: words for loss in others for name, words in watched_and_not(loss, layout).items()})
    for loss in others:
        assert_only_watched(tmp_path, f"{loss}-{layout}")


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "rank"), [("ddp", 0), ("fsdp", 1)])
def test_each_drill_is_named(tmp_path, layout, rank):
    common = ["loss=sft", f"parallel={layout}", "train.steps=24", "loader.batch_size=12"]
    common += ["diag.straggler.interval=12", "diag.straggler.warmup=1", f"diag.fault.rank={rank}"]
    drills = {kind: [*common, f"diag.fault.kind={kind}", f"diag.fault.size={size}"] for kind, size in DRILLS.items()}
    launch(tmp_path, drills)
    for kind in DRILLS:
        named = read_lines(tmp_path / kind / "diag" / "stragglers.jsonl")[-1]["stragglers"]
        assert [(each["rank"], each["cause"]) for each in named] == [(rank, kind)]
        verdict, evidence, action = result(tmp_path / kind)["steps"][-1]["alerts"][0].splitlines()
        assert verdict.startswith(f"Straggler: rank {rank}")
        assert "ms a step" in evidence
        assert action == named[0]["action"]

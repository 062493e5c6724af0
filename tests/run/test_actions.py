"""What a run does about a straggler, on real ranks."""

import json
import re
import socket
import sys

import pytest

from tests.support.launch import OWN, ROOT, TRAIN, environment, read_lines, run, run_json, run_ranks, torchrun_command
from tests.support.live import HARNESS

WINDOW = 12
COMMON = [*OWN, "loader.batch_size=16", f"diag.straggler.interval={WINDOW}", "diag.straggler.warmup=1", "optim.lr=0.05"]
COMMON += ["wandb.mode=disabled", "eval.every=0", "diag.straggler.threshold=0.4"]  # above a busy machine's noise
PACED = ["+observers.pace._target_=parts.Pace"]
SLOW = [*PACED, "+observers.pace.rank=1", "+observers.pace.times=3"]


def train(cwd, name, *overrides, ranks=2, check=True):
    return run_ranks(ranks, TRAIN, *COMMON, *overrides, f"hydra.run.dir={name}", cwd=cwd, check=check)


def column(folder, name):
    return [row[name] for row in read_lines(folder / "metrics.jsonl")[1:]]


def stragglers(folder):
    reports = read_lines(folder / "diag/stragglers.jsonl")
    return {each["step"]: [(one["rank"], one["cause"]) for one in each["stragglers"]] for each in reports}


@pytest.fixture(scope="module")
def rebalanced(tmp_path_factory):
    """Rank 1 is slow for four windows of seven."""
    cwd, steps = tmp_path_factory.mktemp("rebalance"), f"train.steps={7 * WINDOW}"
    train(cwd, "plain", steps, "diag=basic")
    recovers = f"+observers.pace.until={4 * WINDOW}"
    return cwd, train(cwd, "run", steps, *SLOW, recovers, "diag.straggler.action=rebalance")


def test_shares_change_at_the_named_step_and_come_back(rebalanced):
    folder = rebalanced[0] / "run"
    first, *_, last = read_lines(folder / "diag/actions.jsonl")
    assert (first["step"], first["action"], first["from_step"]) == (2 * WINDOW, "rebalance", 2 * WINDOW + 3)
    assert (first["shares"][1], last["shares"]) == (pytest.approx(0.28, abs=0.08), [0.5, 0.5])
    imbalance = column(folder, "data/rank_imbalance")
    uneven = [step for step, value in enumerate(imbalance, 1) if value > 1.2]
    assert (uneven[0], uneven[-1] < last["from_step"]) == (first["from_step"], True)
    assert [stragglers(folder)[window * WINDOW] for window in (3, 4)] == [[(1, "device")]] * 2


def test_the_model_and_its_examples_are_those_of_equal_shares(rebalanced):
    ours, plain = rebalanced[0] / "run", rebalanced[0] / "plain"
    assert column(ours, "train/loss") == pytest.approx(column(plain, "train/loss"), rel=1e-5)
    assert column(ours, "train/loss") != column(plain, "train/loss")  # so a rerun does need the record
    assert column(ours, "data/tokens") == column(plain, "data/tokens")


def test_the_console_tells_each_event_once(rebalanced):
    output = rebalanced[1].stdout
    assert [output.count(words) for words in ("Straggler: rank 1", "is no longer slow")] == [1, 1]
    assert output.count("Per step:") <= 2  # on a busy machine, communication may be named once too
    assert (rebalanced[0] / "run/logs/rank0.log").read_text().count("Per step:") == 7
    assert re.search(r"Wall time .*start-up .*steps .*evaluation .*saving", output)
    assert re.search(r"Bottleneck +Com\w+ takes \d+% of a step", output)


def test_a_rerun_deals_as_recorded_and_reports_are_rebuilt_alike(rebalanced):
    cwd = rebalanced[0]
    run_ranks(2, TRAIN, "repeat=run", "observers.pace.times=1", "hydra.run.dir=again", cwd=cwd)
    for name in ("train/loss", "train/grad_norm", "data/rank_imbalance"):
        assert column(cwd / "again", name) == column(cwd / "run", name)
    weights, deals = "export/model.safetensors", "diag/actions.jsonl"
    assert (cwd / "again" / weights).read_bytes() == (cwd / "run" / weights).read_bytes()
    assert [line | {"by": "straggler"} for line in read_lines(cwd / "again" / deals)] == read_lines(cwd / "run" / deals)
    recorded = (reports := cwd / "run/diag/stragglers.jsonl").read_text()
    reports.unlink()
    run([*HARNESS, "report", "run"], cwd=cwd)
    assert reports.read_text() == recorded


def test_the_timeline_opens_as_a_trace(rebalanced):
    events = json.loads((rebalanced[0] / "run/diag/timeline.json").read_text())["traceEvents"]
    drawn = {(each["pid"], each["args"]["step"]) for each in events if each["name"] == "backward"}
    assert drawn == {(pid, 7 * WINDOW - back) for pid in (1, 2) for back in range(3)}


@pytest.mark.slow
def test_a_resume_starts_with_equal_shares_and_a_rerun_repeats_both_launches(tmp_path):
    crash = ["diag.fault.kind=crash", "diag.fault.step=35", "checkpoint.every=30", "train.steps=40"]
    assert train(tmp_path, "run", *SLOW, *crash, "diag.straggler.action=rebalance", check=False).returncode
    repeated = sum(column(tmp_path / "run", "time/step")[30:])
    output = run_ranks(2, TRAIN, "resume=run", cwd=tmp_path).stdout
    lines = read_lines(tmp_path / "run/diag/actions.jsonl")
    assert [(line["from_step"], line["by"]) for line in lines] == [(27, "straggler"), (31, "resume")]
    seconds = json.loads((tmp_path / "run/wall_time.json").read_text())["seconds"]
    assert seconds["repeated"] == pytest.approx(repeated, abs=0.002)
    assert seconds["steps"] == pytest.approx(sum(column(tmp_path / "run", "time/step")), rel=0.05)
    assert "steps repeated after a restart" in output
    assert "The losses matched bit for bit on all 40 steps." in run([*HARNESS, "rerun", "run"], cwd=tmp_path).stdout


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "layout"), [("slow", "fsdp"), ("data", "ddp")])
def test_three_ranks_rebalance_for_a_drill_within_their_micro_batches(tmp_path, kind, layout):
    job = [*PACED, f"parallel={layout}", "train.steps=48", "loader.batch_size=30", "loader.micro_batch_size=4"]
    drill = [f"diag.fault.kind={kind}", "diag.fault.rank=2", f"diag.fault.size={4 if kind == 'slow' else 0.15}"]
    train(tmp_path, "plain", *job, ranks=3)
    train(tmp_path, "run", *job, *drill, "diag.straggler.action=rebalance", ranks=3)
    first, *_ = read_lines(tmp_path / "run/diag/actions.jsonl")
    assert (first["shares"][0] == first["shares"][1] > 1.5 * first["shares"][2], first["drill"]) == (True, True)
    assert stragglers(tmp_path / "run")[48] == [(2, "device" if kind == "slow" else kind)]
    assert column(tmp_path / "run", "train/loss") == pytest.approx(column(tmp_path / "plain", "train/loss"), rel=1e-5)


@pytest.mark.slow
def test_a_trace_names_the_scope_in_which_the_slow_rank_differs(tmp_path):
    output = train(tmp_path, "run", *SLOW, "train.steps=28", "diag.straggler.action=trace").stdout
    (line,) = read_lines(tmp_path / "run/diag/actions.jsonl")
    assert (line["action"], line["ranks"], line["steps"]) == ("trace", [1, 0], [25, 26])
    assert line["scopes"][0]["name"] == "forward"
    assert line["scopes"][0]["ms"] > 2 * line["scopes"][0]["peer_ms"]
    assert "rank 1 took longer than rank 0 in scopes forward" in output
    assert len(list(tmp_path.glob("run/diag/rank*/profile_step2[56].json"))) == 4
    assert [row["step"] for row in read_lines(tmp_path / "run/metrics.jsonl") if "time/traced" in row] == [25, 26]


@pytest.mark.slow
def test_a_stop_saves_lists_the_host_and_exits_with_its_own_status(tmp_path):
    done = train(tmp_path, "run", *SLOW, "train.steps=99", "diag.straggler.action=stop", check=False)
    record = run_json(tmp_path / "run")
    assert (done.returncode, record["status"], record["stopped_by"], record["steps"]) == (
        4,
        "stopped",
        "a straggler",
        24,
    )
    assert (tmp_path / "run/diag/exclude_hosts.txt").read_text() == f"{socket.gethostname()}\n"
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000024"]


@pytest.mark.slow
def test_torchrun_does_not_train_on_with_the_slow_host_but_a_resume_does(tmp_path):
    job = [*COMMON, *SLOW, "train.steps=30", "diag.straggler.action=stop", "hydra.run.dir=run"]
    done = run(torchrun_command(2, "--max-restarts=1", TRAIN, *job), cwd=tmp_path, check=False)
    assert (done.returncode, done.stdout.count("whose host is still in it")) == (1, 1)
    assert (run_json(tmp_path / "run")["steps"], run_json(tmp_path / "run")["resumes"]) == (24, [])
    run([*HARNESS, "train", "resume=run"], cwd=tmp_path)
    assert run_json(tmp_path / "run")["status"] == "finished"
    assert run([*HARNESS, "train", *job[:-1], "hydra.run.dir=other"], cwd=tmp_path, check=False).returncode == 4


def test_the_slurm_example_goes_on_without_the_slow_hosts(tmp_path):
    stop = r'printf "a.site\nb\n" > $RUN/diag/exclude_hosts.txt'
    programs = {
        "scontrol": "echo localhost",
        "srun": f"mkdir -p $RUN/diag; {stop}; exit 1",
        "sbatch": 'echo "$RUN" "$@"',
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "localhost", "SLURM_NNODES": "1", "SLURM_CPUS_PER_TASK": "64"}
    example, env = ROOT / "examples/slurm.sbatch", environment(PATH=f"{tmp_path}:/usr/bin:/bin", **job)
    words = run(["bash", example, "loss=sft"], cwd=tmp_path, env=env).stdout.split()
    assert words == ["outputs/slurm-7", "--exclude=a,b", "--dependency=afterany:7", str(example), "loss=sft"]
    again = run(["bash", example], cwd=tmp_path, env=env, check=False)  # it fails for another reason
    assert (again.returncode, again.stdout) == (1, "")


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "rank"), [(2, 0), (3, 1)])
def test_a_slow_link_is_pinned_to_its_rank(tmp_path, ranks, rank):
    drill = ["diag.fault.kind=link", f"diag.fault.rank={rank}", "diag.fault.size=0.03"]
    output = train(tmp_path, "run", *drill, "train.steps=24", ranks=ranks).stdout
    assert stragglers(tmp_path / "run")[24] == [(rank, "link")]
    assert re.search(rf"Straggler: rank {rank} on .* has a slow link. This is a drill.", output)


@pytest.mark.slow
def test_when_every_rank_waits_for_data_the_bottleneck_says_so(tmp_path):
    drill = ["diag.fault.kind=data", "diag.fault.rank=all", "diag.fault.size=0.08"]
    output = train(tmp_path, "run", *drill, "train.steps=24", "diag.straggler.action=rebalance").stdout
    for report in read_lines(tmp_path / "run/diag/stragglers.jsonl"):
        assert (report["bottleneck"], report["stragglers"], report["bottleneck_share"] > 0.5) == ("data", [], True)
    assert output.count("Waiting for data takes") == output.count("A drill is running: every rank gets its") == 2
    assert not (tmp_path / "run/diag/actions.jsonl").exists()


@pytest.mark.slow
def test_a_leak_is_named_with_its_rank_and_rate(tmp_path):
    leak = ["+observers.leak._target_=parts.Leak", "+observers.leak.megabytes=3"]
    output = train(tmp_path, "run", *leak, "train.steps=72").stdout
    (rate,) = re.findall(r"Memory grows steadily on rank 1.\nIts host memory has risen by ([\d.]+) MB a step", output)
    assert float(rate) == pytest.approx(3, abs=0.5)
    assert "Memory grows steadily on rank 1." in (tmp_path / "run/report.html").read_text()
    peak = json.loads((tmp_path / "run/diag/rank0/memory_peak.json").read_text())
    assert (sum(peak["parts"].values()), peak["parts"]["weights"]) == (peak["bytes"], 4 * (260 * 4 + 4 + 1))


@pytest.mark.slow
def test_running_out_of_memory_leaves_the_breakdown_the_shape_and_overrides(tmp_path):
    greedy = ["+observers.greedy._target_=parts.Greedy", "+observers.greedy.step=2", "collator=padded"]
    done = run([sys.executable, TRAIN, *COMMON, *greedy, "hydra.run.dir=run"], cwd=tmp_path, check=False)
    peak = json.loads((tmp_path / "run/diag/rank0/memory_peak.json").read_text())
    rows, width = peak["micro_batch"]["input_ids"]
    assert (peak["out_of_memory"], peak["step"], peak["scope"][:2], rows) == (
        True,
        3,
        ["step", "forward"],
        peak["micro_batch"]["index"][0],
    )
    assert peak["overrides"] == [f"loader.micro_batch_size={rows // 2}", f"collator.max_tokens={rows * width // 2}"]
    assert peak["parts"]["optimiser"] >= 2 * peak["parts"]["weights"] > 0
    for text in (done.stderr, (tmp_path / "run/report.html").read_text()):
        assert all(words in text for words in ("optimiser", f"input_ids [{rows}, {width}]", *peak["overrides"]))


@pytest.mark.slow
def test_a_short_run_gets_one_quiet_note(tmp_path):
    done = train(tmp_path, "run", "train.steps=2", "diag=full")
    note = (
        "The run was too short for the straggler detector (diag.straggler.interval=12), dep-gen (diag.dep_gen.step=3)."
    )
    page = (tmp_path / "run/report.html").read_text()
    assert (done.stdout.count(note), page.count(note)) == (1, 1)
    assert "produced nothing" not in done.stdout + done.stderr + page

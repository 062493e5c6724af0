"""Each drill on rank 0 and on rank 1, as one sweep that torchrun restarts until all its jobs have finished."""

import itertools
import json
import re

import pytest

from tests.support.launch import OWN, TRAIN, read_lines, run, run_json, torchrun_command, wandb_records

pytestmark = pytest.mark.slow  # six launches
JOBS = list(itertools.product(("hang", "kill", "crash", "nan"), (0, 1)))
FATAL = JOBS[:6]


@pytest.fixture(scope="module")
def drilled(tmp_path_factory):
    cwd = tmp_path_factory.mktemp("drills")
    drills = ["diag.fault.kind=hang,kill,crash,nan", "diag.fault.rank=0,1", "diag.fault.step=6"]
    limits = ["train.steps=8", "checkpoint.every=3", "diag.watchdog.timeout=4", "optim.lr=0.05"]
    done = run(torchrun_command(2, "--max-restarts=5", TRAIN, "-m", *OWN, *drills, *limits), cwd=cwd)
    (sweep,) = cwd.glob("outputs/*/*")
    return {job: sweep / str(number) for number, job in enumerate(JOBS)}, done


@pytest.mark.parametrize("job", FATAL, ids=str)
def test_a_restart_resumes_in_the_same_folder_to_the_same_weights(drilled, job):
    folder, other = drilled[0][job], drilled[0]["crash", 1 - job[1]]
    record = run_json(folder)
    assert (record["status"], [resume["step"] for resume in record["resumes"]]) == ("finished", [3])
    assert (folder / "export/model.safetensors").read_bytes() == (other / "export/model.safetensors").read_bytes()
    assert [row["step"] for row in read_lines(folder / "metrics.jsonl")] == list(range(9))
    assert [row["step"] for row in read_lines(folder / "diag/indices.jsonl")] == list(range(1, 9))
    phases = (folder / "diag/rank1/phases.log").read_text()
    assert re.findall(r"phase=forward .* step=(\d+)", phases) == list("12345678")


@pytest.mark.parametrize("job", [("kill", 0), ("hang", 1), ("crash", 1)], ids=str)
def test_wandb_carries_on_with_no_gap_or_repeat(drilled, job):
    _, records = wandb_records(drilled[0][job])
    assert [record["history"]["item"]["step"] for record in records if "history" in record] == list(range(9))
    assert {record["run"]["run_id"] for record in records if "run" in record} == {run_json(drilled[0][job])["wandb_id"]}


@pytest.mark.parametrize("rank", [0, 1])
def test_a_hang_names_its_rank_phase_and_line(drilled, rank):
    folder = drilled[0]["hang", rank]
    report = json.loads((folder / "diag/hang_report.json").read_text())
    assert (report["kind"], report["culprits"]) == ("stuck", [rank])
    assert re.fullmatch(rf"Rank {rank} is stuck in phase forward of step 6, at .*faults.py:\d+ .*", report["verdict"])
    assert report["ranks"][1 - rank]["pending"]["operation"] == "all_reduce"
    assert drilled[1].stderr.count(f"Error: {report['verdict']}") == 1
    before = run_json(folder)["resumes"][0]["before"]
    assert (before["status"], before["error"]) == ("failed", report["verdict"])


@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_rank_is_named_by_its_peer(drilled, rank):
    report = json.loads((drilled[0]["kill", rank] / "diag/hang_report.json").read_text())
    assert (report["kind"], report["culprits"]) == ("dead", [rank])


@pytest.mark.parametrize("rank", [0, 1])
def test_a_crash_is_reported_only_by_its_own_rank(drilled, rank):
    error = run_json(drilled[0]["crash", rank])["resumes"][0]["before"]["error"]
    assert error.startswith(f"rank {rank}: InjectedError")
    assert drilled[1].stderr.count(f"Rank {rank} failed:") == 1
    assert "Connection closed" not in drilled[1].stderr


@pytest.mark.parametrize("rank", [0, 1])
def test_a_nan_on_one_rank_skips_the_step_on_all(drilled, rank):
    folder = drilled[0]["nan", rank]
    rows, indices = read_lines(folder / "metrics.jsonl")[1:], read_lines(folder / "diag/indices.jsonl")[5]["indices"]
    assert [row["train/skipped_steps"] for row in rows] == [0] * 5 + [1] * 3
    assert [row["step"] for row in rows if row["train/loss"] is None] == [6]
    (named,) = re.findall(rf"term 'error' is nan on rank {rank}, with examples (\[.*?\])", drilled[1].stdout)
    assert set() < set(json.loads(named)) < set(indices)

"""Stopping, resuming and their refusals, in this process, and on two nodes."""

import errno
import json
import os
import pickle
import shutil
import socket
import subprocess
import sys

import pytest
import torch

from harness.cli.main import main as command
from harness.config.record import diff_settings
from harness.engine import checkpoint_state as state
from harness.errors import UserError
from harness.io.checkpoints import Checkpoint
from harness.models.source import ModelSource
from harness.run.spec import load_config
from tests.support.launch import OWN, OWN_CONF, TIMEOUT, TRAIN, environment, read_lines, run, run_json, write_lines

SMALL = ["train.steps=8", "checkpoint.every=2", "optim.lr=0.05", "wandb.mode=disabled", "hydra.run.dir=run"]


def losses(folder):
    return [row.get("train/loss") for row in read_lines(folder / "metrics.jsonl")]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "logs" not in path.parts}


def saved_steps(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in (folder / "checkpoints").glob("step-*"))


def test_stop_after_keeps_the_schedule_and_a_resume_from_elsewhere_clears_it(train, tmp_path, monkeypatch):
    write_lines(tmp_path / "texts.jsonl", [{"text": f"Line {number} of them."} for number in range(30)])
    own = ["--config-dir", OWN_CONF, "loss=bigram", "model=tiny", "data.path=texts.jsonl", *SMALL]
    train(*own, "hydra.run.dir=whole")
    code, printed = train(*own, "train.stop_after=3")
    assert (code, run_json(tmp_path / "run")["status"], saved_steps(tmp_path / "run")) == (0, "stopped", [2, 3])
    assert "harness train \"resume='run'\"" in printed
    assert "has passed" in train("resume=run", "train.stop_after=2")[1]
    monkeypatch.chdir(tmp_path / "whole")
    assert train("resume=../run")[0] == 0
    assert run_json(tmp_path / "run")["status"] == "finished"
    assert losses(tmp_path / "run") == losses(tmp_path / "whole")
    assert train("resume=.")[1].endswith("has finished already.\n")


def test_an_export_of_an_attempt_that_died_is_not_taken_for_a_longer_runs(train, tmp_path):
    train(*OWN, *SMALL)
    (tmp_path / "run/run.json").write_text(json.dumps(run_json(tmp_path / "run") | {"status": "running"}))
    train("resume=run", "train.steps=12", "train.stop_after=10")
    assert [path.name for path in (tmp_path / "run").glob("export*")] == ["export-before-resume1"]


def test_a_new_key_deep_in_a_users_section_is_a_change():
    before, after = ({"loss": {"_target_": "mine.Loss", "weights": each}} for each in ({"a": 1}, {"a": 1, "b": 2}))
    assert list(map(str, diff_settings(before, after))) == ["loss.weights.b (absent -> 2)"]


def test_one_unchanged_command_starts_continues_and_leaves_a_finished_run_alone(train, tmp_path):
    command, folder = [*OWN, *SMALL, "resume=auto", "train.stop_after=5"], tmp_path / "run"
    assert [(train(*command)[0], run_json(folder)["status"]) for _ in range(2)] == [(0, "stopped"), (0, "finished")]
    before = contents(folder)
    assert train(*command) == (0, "The run in run has finished already.\n")
    assert "train.steps (8 -> 9)" in train(*command, "train.steps=9")[1]
    code, printed = train(*OWN, *SMALL)
    assert (code, "already holds a run" in printed, contents(folder)) == (1, True, before)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("seed=1", "seed (0 -> 1)"),
        ("loss.fault=local_mean", "loss.fault (none -> local_mean)"),
        ("+loss.width=5", "loss.width (absent -> 5)"),
        ("data.count=41", "data.count (40 -> 41)"),
        ("loader.batch_size=3", "loader.batch_size (8 -> 3)"),
        ("train.steps=3", "has trained 3 steps"),
    ],
)
def test_changed_settings_are_refused_by_name_and_change_nothing(train, tmp_path, change, named):
    train(*OWN, *SMALL, "train.stop_after=3")
    before = contents(tmp_path / "run")
    for code, printed in (train("resume=run", change), train(*OWN, *SMALL, "resume=auto", change)):
        assert code != 0
        assert named in printed
    assert contents(tmp_path / "run") == before


def test_data_may_move_but_not_change(train, tmp_path):
    write_lines(tmp_path / "a.jsonl", [{"text": f"Line {number} of them."} for number in range(30)])
    train("--config-dir", OWN_CONF, "loss=bigram", "model=tiny", "data.path=a.jsonl", *SMALL, "train.stop_after=3")
    shutil.copy(tmp_path / "a.jsonl", tmp_path / "b.jsonl")
    write_lines(tmp_path / "a.jsonl", [{"text": f"Line {number} of those."} for number in range(30)])
    assert "the contents of data.path=a.jsonl, of the evaluation data" in train("resume=run")[1]
    assert train("resume=run", "data.path=b.jsonl", "optim.lr=0.01", "collator=single")[0] == 0
    assert "optim.lr (0.05 -> 0.01)" in run_json(tmp_path / "run")["resumes"][0]["changed"]


@pytest.mark.parametrize("file", ["__0_0.distcp", ".metadata", "checkpoint.json"])
def test_a_damaged_checkpoint_is_named_and_the_previous_one_used(train, tmp_path, file):
    train(*OWN, *SMALL, "hydra.run.dir=whole")
    train(*OWN, *SMALL, "train.stop_after=5")
    path = tmp_path / "run/checkpoints/step-000005" / file
    data = bytearray(path.read_bytes())
    data[data.index(b": 5") + 2 if file.endswith("json") else len(data) // 2] ^= 1
    path.write_bytes(data)
    assert f"step-000005 is damaged: {file} has changed" in train("resume=run")[1]
    assert run_json(tmp_path / "run")["resumes"][0]["step"] == 4
    assert losses(tmp_path / "run") == losses(tmp_path / "whole")


def test_with_no_intact_checkpoint_left_nothing_is_overwritten(train, tmp_path):
    train(*OWN, *SMALL, "train.stop_after=1")
    (tmp_path / "run/checkpoints/step-000001/.metadata").unlink()
    before = contents(tmp_path / "run")
    assert "No intact checkpoint is left" in train("resume=run")[1]
    assert contents(tmp_path / "run") == before


def test_metadata_builds_nothing_but_torchs_own_records(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(print))
    with pytest.raises(UserError, match=r"names builtins\.print"):
        state.CheckpointReader(tmp_path).read_metadata()


def test_the_last_few_and_the_best_are_kept(train, tmp_path):
    train(*OWN, *SMALL, "checkpoint.every=1", "eval.every=1", "optim.lr=20", "optim.warmup=8")
    held_out = {row["step"]: row["eval/loss"] for row in read_lines(tmp_path / "run/metrics.jsonl")[1:]}
    best = min(held_out, key=held_out.get)
    assert best < 7
    assert saved_steps(tmp_path / "run") == [best, 7, 8]


def test_saves_can_go_by_the_clock_and_be_dropped_at_the_end(train, tmp_path):
    train(*OWN, *SMALL, "checkpoint.every=0", "checkpoint.minutes=1e-9", "checkpoint.keep=9", "train.stop_after=3")
    assert saved_steps(tmp_path / "run") == [1, 2, 3]
    train("resume=run", "checkpoint.keep_finished=false")
    assert [(tmp_path / "run" / name).exists() for name in ("checkpoints", "export")] == [False, True]


def test_a_full_disk_is_named_and_leaves_the_last_checkpoint_intact(train, tmp_path, monkeypatch):
    train(*OWN, *SMALL, "train.stop_after=3")

    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as full:
        full.setattr(state.dcp.filesystem, "_write_item", no_room)
        code, printed = train("resume=run")
    assert code == 1
    assert "checkpoint of step 4 could not be written: [Errno 28] No space left" in printed
    assert "step 3 is intact" in printed
    assert "Traceback" not in printed
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["step-000002", "step-000003"]
    assert Checkpoint.at(tmp_path / "run/checkpoints/step-000003").damage() is None
    assert train("resume=run")[0] == 0


def test_synchronised_garbage_collection_does_not_hide_the_frozen_target_from_the_memory_monitor(train, tmp_path):
    assert train("loss=dspark", "model=tiny", "train.steps=2", "diag.gc.every=2", "hydra.run.dir=run")[0] == 0
    target = ModelSource(load_config(["model=tiny"]).model).causal_lm(torch.float32)
    peak = json.loads((tmp_path / "run/diag/rank0/memory_peak.json").read_text())
    assert peak["parts"]["frozen"] >= target.get_input_embeddings().weight.nbytes


def test_too_many_non_finite_steps_end_the_run(train, tmp_path):
    code, printed = train(*OWN, *SMALL, "diag.fault.kind=nan", "diag.fault.size=3", "train.skip_limit=2")
    assert (code, printed.count("was skipped on all ranks. This is a drill.\n")) == (1, 2)
    assert "at step 3. Training stopped" in run_json(tmp_path / "run")["error"]


@pytest.mark.slow
def test_rerun_says_what_differs_and_whether_the_losses_matched(train, tmp_path, capfd):
    write_lines(tmp_path / "a.jsonl", [{"text": f"Line {number} of them."} for number in range(30)])
    train("--config-dir", OWN_CONF, "loss=bigram", "model=tiny", "data.path=a.jsonl", *SMALL)
    rerun = [sys.executable, "-c", "from harness.cli.main import main; main()", "rerun", "run"]
    assert run(rerun, cwd=tmp_path).stdout.endswith("The losses matched bit for bit on all 8 steps.\n")

    record = run_json(tmp_path / "run")
    record["packages"]["torch"], record["commit"] = "2.11.0", "0" * 40
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    write_lines(tmp_path / "a.jsonl", [{"text": f"Line {number} of those."} for number in range(30)])
    changed = run(rerun, cwd=tmp_path, check=False)
    first = changed.stdout.partition("Lockstep:")[0]
    assert all(words in first for words in ("git checkout 0000", "torch 2.11.0 -> ", "a.jsonl gives other examples"))
    assert (changed.returncode, "did not match: step 1" in changed.stdout) == (1, True)
    with pytest.raises(SystemExit):
        command(["rerun", "nowhere"])
    assert "is not a run" in capfd.readouterr().err
    with pytest.raises(SystemExit):
        command(["export", str(tmp_path / "run/checkpoints/step-999")])
    assert "step-999 does not exist" in capfd.readouterr().err


def test_a_live_jobs_folder_is_refused_and_a_dead_ones_taken_over(train, tmp_path):
    train(*OWN, *SMALL, "train.stop_after=3")
    hold = "import fcntl, time; fcntl.lockf(f := open('run/.lock', 'a'), 2); print(flush=True); time.sleep(99)"
    with subprocess.Popen([sys.executable, "-c", hold], stdout=subprocess.PIPE) as live:
        live.stdout.readline()
        before = contents(tmp_path / "run")
        code, printed = train("resume=run")
        live.kill()
    assert (code, "Another job is running" in printed, contents(tmp_path / "run")) == (1, True, before)
    assert train("resume=run")[0] == 0


@pytest.mark.slow
def test_on_two_nodes_a_signal_to_one_rank_saves_and_stops_all(train, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    nodes = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
    signaller = ["_target_=parts.Signaller", "rank=1", "step=4"]
    own = [*OWN, *SMALL[:-1], "parallel=fsdp", *(f"+observers.mine.{key}" for key in signaller)]
    launch = [sys.executable, "-m", "torch.distributed.run", *nodes, TRAIN, *own]
    launchers = [subprocess.Popen(launch, cwd=tmp_path, env=environment()) for _ in range(2)]
    assert [launcher.wait(TIMEOUT) for launcher in launchers] == [0, 0]

    (folder,) = tmp_path.glob("outputs/*/*")
    record = run_json(folder)
    assert (record["status"], record["stopped_by"], record["world_size"]) == ("stopped", "SIGUSR1", 2)
    assert (saved_steps(folder), read_lines(folder / "metrics.jsonl")[-1]["own/twice"]) == ([4, 5], 10)
    train(f"resume='{folder}'")
    train(*OWN, *SMALL)
    assert losses(folder)[1:] == pytest.approx(losses(tmp_path / "run")[1:], rel=1e-5)

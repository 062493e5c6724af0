"""W&B's service process is suspended or killed, and runs that were resumed or cut short are synced."""

import math
import os
import re
import signal
import sys
import time

import pytest

from harness.report import wandb_parts
from tests.support.launch import TRAIN, environment, run_json, run_ranks, torchrun_command, wandb_records
from tests.support.live import SMALL, at_gate, gate, paste, processes_in, wait_until
from tests.support.wandb_server import KEY, wandb_server

pytestmark = pytest.mark.slow
STEPS = list(range(13))


@pytest.fixture
def server():
    with wandb_server() as server:
        server.account = {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": KEY, "WANDB_MODE": "online"}
        yield server


def steps_at(server, folder):
    rows = server.histories[run_json(folder)["wandb_id"]]
    assert [row["_step"] for row in rows] == [row["step"] for row in rows]
    return [row["step"] for row in rows]


def service_in(folder):
    return next((pid for pid, name in processes_in(folder).items() if name == "wandb-core"), None)


@pytest.mark.parametrize(
    ("blow", "mode", "flushed"),
    [(signal.SIGSTOP, "offline", True), (signal.SIGKILL, "offline", False), (signal.SIGKILL, "online", True)],
)
def test_the_sweep_warns_once_goes_on_and_the_rest_is_sent_later(tmp_path, server, blow, mode, flushed):
    job = [*SMALL, *gate(3), "seed=0,1", "hydra.sweep.dir=sweep", "wandb.timeout=5", f"wandb.mode={mode}"]
    with at_gate(torchrun_command(2, TRAIN, "-m", *job), tmp_path, environment(**server.account)) as launcher:
        wait_until(lambda: list(tmp_path.glob("sweep/0/wandb/*run-*/*.wandb")))
        time.sleep(3 * flushed)  # otherwise the part's file may be left without its header
        os.kill(service_in(tmp_path), blow)
        (tmp_path / "go").touch()
        assert launcher.wait(120) == 0
        wait_until(lambda: not processes_in(tmp_path), seconds=10)
    printed, (first, second) = (tmp_path / "output").read_text(), (tmp_path / "sweep" / job for job in "01")
    assert (printed.count("Warning: W&B"), "Traceback" in printed) == (1, False), printed
    assert [run_json(job)["status"] for job in (first, second)] == ["finished"] * 2
    if mode == "offline":
        assert [each["history"]["item"]["step"] for each in wandb_records(second)[1] if "history" in each] == STEPS
    for command in (re.search(r"later, run: (.*)", printed)[1], "harness sync sweep"):
        paste(command, tmp_path, **server.account)
        assert steps_at(server, first) == STEPS
    assert steps_at(server, second) == STEPS


def test_a_resumed_offline_run_syncs_as_one(tmp_path, server):
    run_ranks(1, TRAIN, *SMALL, "train.stop_after=4", cwd=tmp_path)
    run_ranks(1, TRAIN, "resume=run", "train.stop_after=8", cwd=tmp_path)
    printed = run_ranks(2, TRAIN, "resume=run", cwd=tmp_path).stdout
    records = wandb_records(tmp_path / "run")[1]
    assert [each["history"]["item"]["_step"] for each in records if "history" in each] == STEPS
    paste(re.search(r"wandb sync .*", printed)[0], tmp_path, **server.account)
    assert steps_at(server, tmp_path / "run") == STEPS


def test_a_part_that_a_kill_cut_short_does_not_keep_later_ones_from_syncing(tmp_path, server, monkeypatch):
    run_ranks(1, TRAIN, *SMALL, "train.steps=100", "train.stop_after=90", cwd=tmp_path)
    (file,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert file.stat().st_size > 2 * 32768
    monkeypatch.setattr(wandb_parts, "_NEARLY_FULL_BYTES", math.inf)
    assert wandb_parts.ends_with_exit(file.parent)
    os.truncate(file, 2 * 32768)
    assert not wandb_parts.ends_with_exit(file.parent)
    printed = run_ranks(1, TRAIN, "resume=run", cwd=tmp_path).stdout
    paste(re.search(r"wandb sync .*", printed)[0], tmp_path, **server.account)
    assert steps_at(server, tmp_path / "run") == list(range(101))


def test_a_run_that_began_offline_and_resumes_online_is_whole(tmp_path, server):
    run_ranks(1, TRAIN, *SMALL, "train.stop_after=4", cwd=tmp_path)
    paste(f"{sys.executable} {TRAIN} resume=run", tmp_path, **server.account)
    assert steps_at(server, tmp_path / "run") == STEPS


def test_without_a_login_the_missing_rows_become_an_offline_part(tmp_path, server):
    run_ranks(1, TRAIN, *SMALL, "wandb.mode=disabled", cwd=tmp_path)
    printed = paste("harness sync run", tmp_path).stdout
    assert server.bodies == []
    paste(re.search(r"wandb sync .*", printed)[0], tmp_path, **server.account)
    assert steps_at(server, tmp_path / "run") == STEPS

"""A run outlives its terminal, saves when it is hung up on, and is told apart from one that was killed."""

import fcntl
import os
import pty
import signal
import sys
import time
from contextlib import suppress

import pytest

from harness.cli.main import main
from harness.io import lock
from tests.support.launch import TIMEOUT, TRAIN, read_lines, run, run_json, run_ranks, torchrun_command
from tests.support.live import HARNESS, SMALL, at_gate, gate, processes_in, wait_until

QUIET = [*SMALL, "wandb.mode=disabled"]


def signalling(name):
    keys = ["_target_=parts.Signaller", "rank=0", "step=4", f"name={name}"]
    return [f"+observers.mine.{key}" for key in keys]


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR2"])
def test_a_hang_up_or_submitits_warning_saves_and_stops(train, tmp_path, name):
    earlier = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
    code, printed = train(*QUIET, *signalling(name))
    signal.signal(signal.SIGHUP, earlier)
    assert (code, f"stopped by {name}. Step 5 is saved." in printed) == (128 + signal.Signals[name], True)
    assert run_json(tmp_path / "run")["status"] == "stopped"
    assert (tmp_path / "run/checkpoints/step-000005").is_dir()


@pytest.mark.slow
def test_a_signal_while_a_job_closes_its_files_ends_the_sweep(tmp_path):
    (tmp_path / "late.py").write_text(
        "import os, signal\n"
        "from harness.api import Observer\n"
        "class Late(Observer):\n"
        "    def __exit__(self, *_):\n"
        "        if os.environ['RANK'] == '1':\n"
        "            signal.raise_signal(signal.SIGUSR2)\n"
    )
    sweep = ["seed=0,1", "hydra.sweep.dir=sweep", "+observers.late._target_=late.Late"]
    run_ranks(2, TRAIN, "-m", *QUIET, *sweep, cwd=tmp_path, check=False)
    assert (run_json(tmp_path / "sweep/0")["status"], (tmp_path / "sweep/1").exists()) == ("finished", False)


@pytest.mark.slow
@pytest.mark.parametrize("prefix", [["nohup"], ["env", "--default-signal=HUP"]], ids=["nohup", "plain"])
def test_a_hang_up_to_the_launcher_and_its_ranks_is_ignored_only_under_nohup(tmp_path, prefix):
    with at_gate([*prefix, *HARNESS, "train", *QUIET, *gate(3)], tmp_path) as launcher:
        for pid in processes_in(tmp_path):
            os.kill(pid, signal.SIGHUP)
        (tmp_path / "go").touch()
        code = launcher.wait(TIMEOUT)
    assert (code, run_json(tmp_path / "run")["status"]) == (
        (0, "finished") if prefix == ["nohup"] else (129, "stopped")
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["closed pipe", "closed terminal", "full pipe", "frozen terminal"])
def test_the_run_finishes_without_its_output_and_the_log_has_the_rest(tmp_path, kind):
    reader, writer = pty.openpty() if "terminal" in kind else os.pipe()
    command = torchrun_command(2, TRAIN) if kind == "closed pipe" else [sys.executable, TRAIN]
    with at_gate([*command, *SMALL, "eval.every=2", *gate(3)], tmp_path, stdout=writer, stderr=writer) as process:
        if kind == "full pipe":
            assert b"Lockstep" in os.read(reader, 1 << 16)
            os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
        elif kind == "frozen terminal":  # with less room left than a line needs, if any
            filler = os.open(os.ttyname(writer), os.O_WRONLY | os.O_NONBLOCK)
            for _ in range(20):
                time.sleep(0.01)
                with suppress(BlockingIOError):
                    os.write(filler, b"x" * 4096)
            os.close(filler)
        else:
            os.close(reader)
        (tmp_path / "go").touch()
        assert process.wait(TIMEOUT) == 0
    os.close(writer)
    assert run_json(tmp_path / "run")["status"] == "finished"
    assert [row["step"] for row in read_lines(tmp_path / "run/metrics.jsonl")] == list(range(13))
    log = (tmp_path / "run/logs/rank0.log").read_text()
    assert ("Step 10: held-out loss" in log, "Finished 12 steps" in log) == (True, True)


@pytest.mark.slow
def test_every_command_says_whether_a_run_is_live_or_was_killed(train, tmp_path, capfd):
    def told():
        for command in (["report"], ["phases", "--json"], ["compare", "run/diag/rank0/phases.log"], ["export"]):
            try:
                main([*command, "run"])
            except SystemExit as ended:  # a verdict, or an export that exists
                assert ended.code in (1, 2, 3)  # noqa: PT017
            yield capfd.readouterr().err
        yield (tmp_path / "run/report.html").read_text()

    with at_gate([sys.executable, TRAIN, *QUIET, "checkpoint.every=2", *gate(7)], tmp_path) as process:
        wait_until((tmp_path / "run/checkpoints/step-000006").exists)
        live = list(told())
        process.kill()
    for text in live:
        assert ("till running" in text, "illed" in text) == (True, False)
    for text in told():
        assert ("till running" in text, "illed" in text, "harness train" in text) == (False, True, True)
    assert run_json(tmp_path / "run")["status"] == "running"  # reading changes nothing
    (tmp_path / "go").touch()
    assert "The last launch was killed. Resuming after step 6." in train("resume=run")[1]


def test_a_run_that_writes_its_own_report_keeps_its_lock(tmp_path):
    lock.lock(tmp_path)
    ask = [sys.executable, "-c", "import pathlib, harness.io.lock as l; print(l.may_be_locked(pathlib.Path()))"]
    assert (lock.may_be_locked(tmp_path), run(ask, cwd=tmp_path).stdout) == (True, "True\n")
    lock.unlock(tmp_path)
    assert not lock.may_be_locked(tmp_path)

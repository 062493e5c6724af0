"""torchrun is killed or suspended while its ranks go on."""

import json
import signal
import sys

import pytest

from tests.support.launch import TIMEOUT, TRAIN, read_lines, run, run_json, run_ranks, torchrun_command
from tests.support.live import SMALL, at_gate, gate, processes_in, wait_until

pytestmark = pytest.mark.slow  # a launch each


def ranks_have_left(folder, launcher):
    return lambda: not processes_in(folder).keys() - {launcher.pid}


@pytest.mark.parametrize(("ranks", "parallel"), [(1, "ddp"), (2, "fsdp")])
def test_when_it_is_killed_the_ranks_say_one_line_save_and_leave(tmp_path, ranks, parallel):
    command = torchrun_command(ranks, TRAIN, "-m", *SMALL, *gate(3), f"parallel={parallel}", "seed=0,1")
    with at_gate([*command, "hydra.sweep.dir=sweep"], tmp_path) as launcher:
        before = len((output := tmp_path / "output").read_text())
        launcher.kill()
        wait_until(lambda: "The launcher has exited" in output.read_text())
        (tmp_path / "go").touch()
        wait_until(ranks_have_left(tmp_path, launcher))
    record, printed = run_json(tmp_path / "sweep/0"), output.read_text()[before:]
    assert (record["status"], record["stopped_by"], record["steps"]) == ("stopped", "the launcher's exit", 4)
    assert (printed.count("launcher has exited"), "frame #" in printed, "Traceback" in printed) == (1, False, False)
    assert (tmp_path / "sweep/0/checkpoints/step-000004").is_dir()
    assert not (tmp_path / "sweep/1").exists()
    run_ranks(2, TRAIN, "resume=sweep/0", cwd=tmp_path)
    assert [row["step"] for row in read_lines(tmp_path / "sweep/0/metrics.jsonl")] == list(range(13))


def test_while_it_is_suspended_the_job_finishes_and_the_next_gives_up_with_a_message(tmp_path):
    job = [*SMALL, *gate(3), "parallel=fsdp", "checkpoint.every=4", "diag.watchdog.timeout=8", "hydra.sweep.dir=sweep"]
    with at_gate(torchrun_command(2, TRAIN, "-m", *job, "seed=0,1"), tmp_path) as launcher:
        launcher.send_signal(signal.SIGSTOP)
        (tmp_path / "go").touch()
        wait_until(ranks_have_left(tmp_path, launcher), seconds=120)
        printed = (tmp_path / "output").read_text()
        launcher.send_signal(signal.SIGCONT)
        assert launcher.wait(TIMEOUT) == 1
    assert run_json(tmp_path / "sweep/0")["status"] == "finished"
    assert printed.count("is it suspended?") == printed.count("Error: The launcher has not answered for 8 s") == 1
    assert "Ranked by" in printed


def test_after_a_pause_the_sweep_goes_on(tmp_path):
    job = [*SMALL, *gate(3), "diag.watchdog.timeout=60", "hydra.sweep.dir=sweep"]
    with at_gate(torchrun_command(2, TRAIN, "-m", *job, "seed=0,1"), tmp_path) as launcher:
        launcher.send_signal(signal.SIGSTOP)
        (tmp_path / "go").touch()
        wait_until(lambda: "Finished 12 steps" in (tmp_path / "output").read_text(), seconds=120)
        launcher.send_signal(signal.SIGCONT)
        assert launcher.wait(TIMEOUT) == 0
    assert [run_json(tmp_path / "sweep" / job)["status"] for job in "01"] == ["finished"] * 2


@pytest.mark.parametrize(("kind", "error"), [("hang", "Rank 1 is stuck in phase forward"), ("crash", "rank 1: Inj")])
def test_while_it_is_suspended_a_ranks_own_fault_is_still_named(tmp_path, kind, error):
    fault = [f"diag.fault.kind={kind}", "diag.fault.rank=1", "diag.fault.step=6", "diag.watchdog.timeout=8"]
    with at_gate(torchrun_command(2, TRAIN, *SMALL, *gate(3), *fault), tmp_path) as launcher:
        launcher.send_signal(signal.SIGSTOP)
        (tmp_path / "go").touch()
        wait_until(ranks_have_left(tmp_path, launcher), seconds=120)
    assert run_json(tmp_path / "run")["error"].startswith(error)


def test_without_a_watchdog_a_killed_peer_is_still_one_line(tmp_path):
    fault = ["diag=minimal", "diag.fault.kind=kill", "diag.fault.rank=1", "diag.fault.step=2"]
    printed = run_ranks(2, TRAIN, *SMALL, *fault, cwd=tmp_path, check=False).stderr
    label = "Warning: This is a drill: rank 1 is killed, at step 2.\n"
    assert printed == f"{label}Error: Another rank has died, or was killed.\n"


def test_a_barrier_outlasts_the_timeout_of_collectives(tmp_path):
    (tmp_path / "script.py").write_text(
        "import time\n"
        "from harness.distributed import rendezvous, world\n"
        "world._REMINDER_SECONDS = 2\n"
        "with rendezvous.join_world('cpu', 4) as ranks:\n"
        "    time.sleep(6 * (ranks.rank == 1))\n"
        "    ranks.barrier('a download')\n"
    )
    assert "Still waiting for rank 1 to finish a download." in run_ranks(3, "script.py", cwd=tmp_path).stderr


@pytest.mark.parametrize("requeues", [0, 1])
def test_submitits_warning_saves_the_job_and_then_requeues_it_if_asked(tmp_path, requeues):
    launcher = ["hydra/launcher=submitit_local", f"+hydra.launcher.max_num_timeout={requeues}", "hydra.sweep.dir=sweep"]
    warning = [f"+observers.mine.{key}" for key in ("_target_=parts.Signaller", "rank=0", "step=4", "name=SIGUSR2")]
    done = run([sys.executable, TRAIN, "-m", *SMALL, *warning, *launcher], cwd=tmp_path)
    (job,) = json.loads((tmp_path / "sweep/sweep.json").read_text())["jobs"]
    assert (job["status"], "Traceback" in done.stderr) == ("finished" if requeues else "stopped", False)
    assert [resume["step"] for resume in run_json(tmp_path / "sweep/0")["resumes"]] == [5] * requeues
    assert f"60 minutes, at which a job saves and {'queues again' if requeues else 'stops'}" in done.stdout


def test_a_submitit_job_of_two_ranks_continues_after_a_warning_to_one(tmp_path):
    launcher = ["hydra/launcher=submitit_local", "+hydra.launcher.max_num_timeout=1", "hydra.launcher.tasks_per_node=2"]
    warning = [f"+observers.mine.{key}" for key in ("_target_=parts.Signaller", "rank=1", "step=4", "name=SIGUSR2")]
    run([sys.executable, TRAIN, "-m", *SMALL, *warning, *launcher, "hydra.sweep.dir=sweep"], cwd=tmp_path)
    record = run_json(tmp_path / "sweep/0")
    assert (record["status"], record["world_size"], len(record["resumes"])) == ("finished", 2, 1)

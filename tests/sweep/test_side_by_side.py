import re
import signal

import pytest

from tests.support.launch import TIMEOUT, TRAIN, run_json, torchrun_command
from tests.support.live import at_gate, gate, processes_in, wait_until
from tests.sweep.conftest import QUICK

TROUBLE = "+observers.x._target_=parts.Trouble"


def statuses(done):
    return [job["status"] for job in done.jobs.values()]


def test_groups_give_the_numbers_of_all_ranks_in_turn(sweep, tmp_path):
    together, apart = sweep(2, "seed=0,1,2"), sweep(2, "seed=0,1,2", "sweep.ranks_per_job=1", folder="apart")
    values = [job["value"] for job in together.jobs.values()]
    assert (len(set(values)), [job["value"] for job in apart.jobs.values()]) == (3, pytest.approx(values, rel=1e-5))
    assert [run_json(tmp_path / folder / "2")["world_size"] for folder in ("sweep", "apart")] == [2, 1]
    assert re.search(r"Job 0 starts on rank 0: seed=0\nJob 1 starts on rank 1: seed=1\n", apart.stdout)
    assert ("Finished 4 steps" in apart.stdout) is False
    assert "Finished 4 steps" in (tmp_path / "apart/1/logs/console.log").read_text()
    assert "ranks_per_job" not in (tmp_path / "apart/1/config.yaml").read_text()


def test_a_process_that_dies_costs_its_job_alone_and_the_cause_is_kept(sweep):
    done = sweep(2, TROUBLE, "+observers.x.kind=exit,segfault,none", "sweep.ranks_per_job=1", check=False)
    assert (done.returncode, statuses(done)) == (1, ["killed", "killed", "finished"])
    assert [done.jobs[job]["error"] for job in (0, 1)] == [
        "rank 0 exited with status 7",
        "rank 0 was killed by SIGSEGV",
    ]


def test_groups_must_divide_the_launch(sweep):
    done = sweep(1, "seed=0,1", "sweep.ranks_per_job=2", check=False)
    assert (done.returncode, "does not divide the launch's 1 rank. Use 1." in done.stderr) == (2, True)


@pytest.mark.slow
def test_while_one_group_hangs_the_other_takes_the_jobs(sweep, tmp_path):
    drills = ["diag.fault.kind=hang,null,crash,kill", "diag.fault.rank=1", "diag.fault.step=2"]
    done = sweep(4, *drills, "diag.watchdog.timeout=10", "sweep.ranks_per_job=2", check=False)
    assert statuses(done) == ["failed", "finished", "failed", "failed"]
    assert done.jobs[0]["error"].startswith("Rank 1 is stuck in phase forward of step 2")
    assert re.findall(r"Job ([012]) starts on ranks (\d)", done.stdout) == [("0", "0"), ("1", "2"), ("2", "2")]
    assert run_json(tmp_path / "sweep/1")["world_size"] == 2


@pytest.mark.slow
def test_new_interpreters_as_on_accelerators_give_the_same_numbers_and_survive_a_failure(sweep):
    forked = sweep(2, folder="forked")
    drills = ["diag.fault.kind=hang,null", "diag.fault.step=2", "diag.watchdog.timeout=4"]
    done = sweep(2, *drills, "sweep.start_method=spawn", check=False)
    assert (statuses(done), done.jobs[1]["value"]) == (["failed", "finished"], forked.jobs[0]["value"])


@pytest.mark.slow
def test_a_rank_that_never_learns_of_its_peers_failure_is_ended(sweep):
    """Rank 1 is suspended, as deaf as in a device's collective."""
    done = sweep(2, TROUBLE, "+observers.x.kind=suspend,none", "diag.watchdog.timeout=4", check=False)
    assert statuses(done) == ["failed", "finished"]


@pytest.mark.slow
def test_a_job_of_one_rank_whose_watchdog_cannot_run_is_ended(sweep):
    limits = ["diag.watchdog.timeout=3", "diag.watchdog.patience=6"]
    done = sweep(1, TROUBLE, "+observers.x.kind=suspend,none", *limits, check=False)
    assert statuses(done) == ["killed", "finished"]
    assert "Error: rank 0 held the GIL or was suspended for 6 s" in done.stderr


@pytest.mark.slow
def test_a_stop_signal_saves_every_group_and_the_same_command_continues(sweep, tmp_path):
    job = ["seed=0,1,2", "train.steps=8", "sweep.ranks_per_job=1", *gate(3)]
    with at_gate(torchrun_command(2, TRAIN, "-m", *QUICK, *job, "hydra.sweep.dir=sweep"), tmp_path) as launcher:
        wait_until(lambda: all((tmp_path / f"sweep/{each}/metrics.jsonl").exists() for each in "01"))
        launcher.send_signal(signal.SIGTERM)
        wait_until(lambda: "closing signal SIGTERM" in (tmp_path / "output").read_text())
        (tmp_path / "go").touch()
        launcher.wait(TIMEOUT)
        wait_until(lambda: not processes_in(tmp_path), seconds=10)
    assert [run_json(tmp_path / "sweep" / each)["status"] for each in "01"] == ["stopped"] * 2
    assert not (tmp_path / "sweep/2").exists()
    assert statuses(sweep(2, *job)) == ["finished"] * 3
    assert [len(run_json(tmp_path / "sweep" / each)["resumes"]) for each in "012"] == [1, 1, 0]


def test_a_signal_to_one_job_stops_the_others_too(sweep):
    signalling = [f"+observers.x.{key}" for key in ("_target_=parts.Signaller", "rank=0", "step=2,-1,-2")]
    done = sweep(2, *signalling, "train.steps=100000", "sweep.ranks_per_job=1", check=False)
    assert (done.returncode, set(statuses(done)), 2 in done.jobs) == (128 + signal.SIGUSR1, {"stopped"}, False)

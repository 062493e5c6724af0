import os
import signal

import optuna
import pytest
from optuna.trial import TrialState

from harness.config.command import Command
from harness.config.compose import Composer
from harness.errors import UserError
from harness.run.pruning import Cutoffs
from harness.sweep.search import cutoffs
from harness.sweep.space import distribution, rounded
from tests.support.launch import TRAIN, read_lines, run_json, run_ranks, torchrun_command
from tests.support.live import at_gate, gate, processes_in, wait_until
from tests.sweep.conftest import QUICK

RATE = "optim.lr=tag(log,interval(1e-4,0.3))"
SEARCH = ["search=optuna", "search.trials=8", "loss=scored", "train.steps=8", "eval.every=2", RATE]


def study_in(folder):
    backend = optuna.storages.journal.JournalFileBackend(str(folder / "study.log"))
    return optuna.load_study(study_name=None, storage=optuna.storages.JournalStorage(backend))


def outcomes(done):
    return [(job["name"], job["status"], job["value"] and round(job["value"], 4)) for job in done.jobs.values()]


def test_it_maximises_prunes_on_all_ranks_and_records_the_study(sweep, tmp_path):
    done, study = sweep(2, *SEARCH), study_in(tmp_path / "sweep")
    pruned = [number for number, job in done.jobs.items() if job["status"] == "pruned"]
    assert [trial.number for trial in study.trials if trial.state == TrialState.PRUNED] == pruned != []
    best = max((job for job in done.jobs.values() if job["value"]), key=lambda job: job["value"])
    assert (study.best_value, f"optim.lr={study.best_params['optim.lr']}") == (best["value"], best["name"])
    for number in pruned:
        job = tmp_path / "sweep" / str(number)
        last = read_lines(job / "metrics.jsonl")[-1]
        earlier = [trial.intermediate_values.get(last["step"]) for trial in study.trials[:number]]
        assert last["eval/score"] < max(filter(None, earlier))
        assert run_json(job)["stopped_by"].startswith(f"eval/score was {last['eval/score']:.4g} at step {last['step']}")
        assert f"Trained {last['step']} of 8 steps." in (job / "logs/rank1.log").read_text()
    assert "eval/score against optim.lr" in (tmp_path / "sweep/report.html").read_text()

    more = sweep(1, *SEARCH, "search.trials=9")
    assert (outcomes(more)[:8], more.stdout.count("\nJob ")) == (outcomes(done), 1)
    for other, message in (("search.seed=1", "with search.seed=0"), ("train.steps=6", "train.steps (8 -> 6)")):
        assert message in sweep(1, *SEARCH, other, check=False).stderr
    assert "holds a sweep with search=optuna" in sweep(1, "seed=0,1", check=False).stderr


def test_trials_that_diverge_or_are_refused_do_not_end_it_and_no_point_is_tried_twice(sweep, tmp_path):
    space = ["optim.lr=0.05,1e30", "optim.warmup=0,3", "optim.decay=1,3", "optim.schedule=wsd", "train.skip_limit=0"]
    done = sweep(1, "search=optuna", "search.prune=0", *space)
    assert [job["status"] for job in done.jobs.values()].count("finished") == 3
    assert len({job["name"] for job in done.jobs.values()}) == len(done.jobs) == 8
    assert "finds no other point" in done.stderr
    assert sum("refused the config" in (job["error"] or "") for job in done.jobs.values()) == 2
    assert [trial.state for trial in study_in(tmp_path / "sweep").trials].count(TrialState.FAIL) == 5


def test_it_fails_if_no_trial_has_a_value(sweep):
    assert sweep(1, "search=optuna", "optim.lr=1e30,1e31", "train.skip_limit=0", check=False).returncode == 1


@pytest.mark.slow
def test_a_draft_is_searched_by_its_accepted_length_and_not_at_all_without_it(tmp_path):
    small = ["model=tiny", "train.steps=2", "eval.every=1", "loader.batch_size=2", "data.eval_max_examples=4"]
    search = ["-m", "loss=dspark", *small, "search=optuna", "search.trials=2", RATE, "wandb.mode=disabled"]
    run_ranks(1, TRAIN, *search, "hydra.sweep.dir=sweep", cwd=tmp_path)
    rows = read_lines(tmp_path / "sweep/0/metrics.jsonl")[1:]
    expected = {row["step"]: row["eval/accepted_length"] for row in rows}
    assert study_in(tmp_path / "sweep").trials[0].intermediate_values == expected
    done = run_ranks(1, TRAIN, *search, "loss.decode_prompts=0", "hydra.sweep.dir=none", cwd=tmp_path, check=False)
    assert (done.returncode, "Job 0 finished without eval/accepted_length" in done.stderr) == (2, True)
    assert not (tmp_path / "none/1").exists()


@pytest.mark.slow
def test_the_seed_gives_the_same_trials_on_any_ranks_and_through_a_kill(sweep, tmp_path):
    search = [*SEARCH, "search.trials=10", "search.concurrency=2", "checkpoint.every=2", *gate(3)]
    (tmp_path / "go").touch()
    expected = outcomes(sweep(1, *search, folder="alone"))
    assert {status for _, status, _ in expected} == {"finished", "pruned"}
    assert outcomes(sweep(1, *search, "search.seed=1", "search.trials=1", folder="other"))[0][0] != expected[0][0]

    search.append("sweep.ranks_per_job=1")
    sweep(2, *search, "search.trials=5")
    for name in ("go", "reached"):
        (tmp_path / name).unlink()
    with at_gate(torchrun_command(2, TRAIN, "-m", *QUICK, *search, "hydra.sweep.dir=sweep"), tmp_path):
        for pid in processes_in(tmp_path):
            os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not processes_in(tmp_path))
    assert TrialState.RUNNING in [trial.state for trial in study_in(tmp_path / "sweep").trials]
    with (tmp_path / "sweep/study.log").open("a") as study:
        study.write('{"op_code":')
    (tmp_path / "go").touch()
    assert outcomes(sweep(2, *search)) == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "nothing to search"),
        (["loss=bigram,scored"], "eval/loss of bigram, eval/score"),
        (["optim.lr=interval(-1,1)"], "optim.lr"),
        ([RATE, "hydra.sweep.subdir=same"], "a folder of its own"),
    ],
)
def test_a_search_that_cannot_work_is_refused_before_any_trial(sweep, overrides, message):
    done = sweep(1, "search=optuna", *overrides, check=False)
    assert (done.returncode, message in done.stderr, done.jobs) == (2, True, {})


def space_of(override):
    return distribution(Command(Composer(), [override], multirun=True).swept[0])


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        (RATE, optuna.distributions.FloatDistribution(1e-4, 0.3, log=True)),
        ("seed=int(interval(1,9))", optuna.distributions.IntDistribution(1, 9)),
        ("seed=range(2,10,4)", optuna.distributions.IntDistribution(2, 6, step=4)),  # Hydra's leaves out its end
        ("optim.warmup=range(0.0,0.5,0.25)", optuna.distributions.FloatDistribution(0, 0.25, step=0.25)),
        ("optim=choice(adamw,muon)", optuna.distributions.CategoricalDistribution(["adamw", "muon"])),
    ],
)
def test_hydras_sweeps_become_distributions(override, expected):
    assert space_of(override) == expected


@pytest.mark.parametrize("override", ["optim.lr=tag(lg,interval(1,2))", "optim.lr=tag(log,interval(0,1))"])
def test_a_range_that_optuna_cannot_draw_from_is_named(override):
    with pytest.raises(UserError, match=r"optim\.lr=tag"):
        space_of(override)


def test_drawn_values_are_short_but_a_narrow_interval_keeps_its_digits():
    assert rounded(0.000123456, space_of(RATE)) == 0.000123
    assert rounded(0.99954321, space_of("optim.warmup=interval(0.999,0.9999)")) == 0.9995432


@pytest.mark.parametrize(("higher", "expected"), [(False, 4.0), (True, 2.0)])
def test_the_cutoff_leaves_out_the_worst_share(higher, expected):
    curves = [{1: float(value), 3: 0.0} for value in range(1, 6)]
    curves[0][2] = 1.0  # one trial alone sets no cutoff, and the third evaluation has none
    trials = [optuna.trial.create_trial(state=TrialState.PRUNED, intermediate_values=each) for each in curves]
    found = Cutoffs("m", higher, cutoffs(trials, 0.25, 1, higher=higher))
    assert found.by_step == {1: expected}
    verdicts = [bool(found.verdict(1, {"m": value})) for value in (1.0, expected, 5.0, float("nan"))]
    assert verdicts == [higher, False, not higher, True]

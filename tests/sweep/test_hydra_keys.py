"""Hydra's own settings work, or are refused before any job runs."""

import json
import re
import sys

import pytest

from harness.cli.main import main
from tests.support.launch import TRAIN, environment, run, run_json, run_ranks, write_lines
from tests.sweep.conftest import QUICK

WITNESS = "+observers.w._target_=parts.Witness"


def witnessed(path):
    return json.loads(path.read_text())


def test_a_subdir_of_ones_own_is_ranked_reported_and_grown(sweep, tmp_path, capsys):
    subdir = "hydra.sweep.subdir='sft/seed ${seed}'"
    assert [job["folder"] for job in sweep(1, subdir, "seed=3,4").jobs.values()] == ["sft/seed 3", "sft/seed 4"]
    assert "2 finished and are skipped" in sweep(1, subdir, "seed=2,3,4").stdout
    (tmp_path / "sweep/jobs.json").unlink()  # which version 0.1 did not write
    main(["report", str(tmp_path / "sweep")])
    page = (tmp_path / "sweep/report.html").read_text()
    assert ("3 of 3 jobs finished" in page, 'href="sft/seed%202/report.html"' in page) == (True, True)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["hydra.sweep.subdir=same"], "gives same to job 0 and same to job 1"),
        (["hydra.sweep.subdir='../${seed}'"], "no folder inside the sweep's"),
        (["hydra.sweep.dir='at${seed}'"], "hydra.sweep.dir differs between the jobs"),
        (["hydra.job.name=a,b"], "hydra.job.name holds for a whole launch"),
        (["hydra.job.num=3"], "hydra.job.num is set by Hydra"),
        (["+hydra.job.env_set.RANK='${hydra.job.num}'"], "hydra.job.env_set names RANK"),
        (["hydra.job.env_copy=[NOT_SET_HERE]"], "hydra.job.env_copy names 'NOT_SET_HERE'"),
        (["+hydra.callbacks.x._target_=no.Such"], "no.Such"),
        (["hydra/sweeper=optuna"], "search=optuna does the same"),
        (["optim.lr=interval(0.1,1)"], "or add search=optuna"),
        (["hydra/launcher=submitit_local", "sweep.ranks_per_job=1"], "Drop them, or drop hydra/launcher"),
    ],
)
def test_what_cannot_work_is_refused_by_name(sweep, tmp_path, overrides, message):
    done = sweep(1, "seed=0,1", *overrides, check=False)
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr
    assert not list(tmp_path.rglob("run.json"))


def test_rank_0s_refusal_ends_the_other_ranks_too(sweep):
    done = sweep(2, "seed=0,1", "hydra.sweep.subdir=same", check=False)
    assert (done.returncode, done.stderr.count("Error:")) == (2, 1)


@pytest.mark.parametrize("flags", [[], ["-m"]], ids=["run", "sweep"])
def test_chdir_keeps_relative_paths_and_printed_commands_right(tmp_path, flags):
    write_lines(tmp_path / "lines.jsonl", [{"text": f"Line {number} of them."} for number in range(30)])
    job = ["data=text", "data.path=lines.jsonl", "hydra.job.chdir=true", "train.stop_after=2", WITNESS]
    folders = ["hydra.run.dir=out/0", "hydra.sweep.dir=out", "hydra.output_subdir=.hydra"]
    printed = run_ranks(2, TRAIN, *flags, *QUICK, *job, *folders, cwd=tmp_path).stdout
    assert re.search(r"Continue +harness train resume=out/0\n", printed)
    assert [(tmp_path / "out/0" / name).exists() for name in ("witness-0-1.json", ".hydra/hydra.yaml")] == [True] * 2
    run_ranks(1, TRAIN, "resume=out/0", cwd=tmp_path)
    assert run_json(tmp_path / "out/0")["status"] == "finished"


def test_hydras_resolver_and_variables_reach_the_jobs(sweep, tmp_path):
    text = (
        "+observers.w.text='${hydra:job.num} ${hydra:runtime.output_dir} ${hydra:runtime.choices.loss} ${oc.env:MINE}'"
    )
    naming = "hydra.job.config.override_dirname.exclude_keys=[observers.w.text]"
    done = sweep(2, "seed=5,6", WITNESS, text, "+hydra.job.env_set.MINE=x", naming, "hydra/job_logging=disabled")
    assert witnessed(tmp_path / "witness-1-1.json") == {
        "text": f"1 {tmp_path}/sweep/1 bigram x",
        "variable": "x",
        "job": 1,
    }
    assert ("Trained 4 of 4 steps" in (tmp_path / "sweep/1/logs/rank1.log").read_text(), len(done.jobs)) == (True, 2)


@pytest.mark.slow
def test_a_variable_may_differ_between_jobs(sweep, tmp_path):
    sweep(1, "seed=5,6", WITNESS, "+hydra.job.env_set.MINE='seed${seed}'")
    assert [witnessed(tmp_path / f"witness-{job}-0.json")["variable"] for job in (0, 1)] == ["seed5", "seed6"]
    run_ranks(1, TRAIN, *QUICK, "seed=7", WITNESS, "+hydra.job.env_set.MINE='seed${seed}'", cwd=tmp_path)
    assert witnessed(tmp_path / "witness-0-0.json")["variable"] == "seed7"
    done = sweep(1, "seed=5,6", "+hydra.job.env_set.MINE='${seed}'", "hydra/launcher=submitit_local", check=False)
    assert (done.returncode, "hydra.job.env_set.MINE refers to a key" in done.stderr) == (2, True)


def test_now_is_one_moment_on_all_ranks(tmp_path):
    job = ["hydra.run.dir='out/${now:%H-%M-%S.%f}'", WITNESS, "+observers.w.text='${hydra:runtime.output_dir}'"]
    run_ranks(2, TRAIN, *QUICK, *job, cwd=tmp_path)
    (folder,) = (tmp_path / "out").iterdir()
    assert [witnessed(tmp_path / f"witness-0-{rank}.json")["text"] for rank in (0, 1)] == [str(folder)] * 2


def test_the_keys_of_a_sweep_are_refused_in_a_single_run(tmp_path):
    for override in ("search=optuna", "sweep.ranks_per_job=1", "seed=0,1"):
        done = run_ranks(1, TRAIN, *QUICK, override, cwd=tmp_path, check=False)
        assert (done.returncode, "ut -m before the overrides" in done.stderr) == (2, True)


@pytest.mark.slow
def test_torch_distributed_launch_passes_a_local_rank(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.launch", "--standalone", "--local-addr=127.0.0.1"]
    run([*launcher, "--nproc-per-node=2", TRAIN, *QUICK, "hydra.run.dir=run"], cwd=tmp_path)
    assert run_json(tmp_path / "run")["world_size"] == 2


SWEEPER = """
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper

node = {"_target_": "hydra_plugins.fixed.Fixed", "direction": "minimize"}
ConfigStore.instance().store(group="hydra/sweeper", name="fixed", node=node)


class Fixed(Sweeper):
    def __init__(self, direction):
        pass

    def setup(self, **context):
        self.launcher = Plugins.instance().instantiate_launcher(**context)

    def sweep(self, arguments):
        fixed = [each for each in arguments if not each.startswith("optim.lr")]
        returned = self.launcher.launch([[*fixed, f"optim.lr={lr}"] for lr in (1e30, 0.05, 0.05)], 0)
        print("RETURNED", *(each.return_value for each in returned))
"""


@pytest.mark.slow
def test_a_sweeper_of_hydras_gets_the_right_direction_and_no_nan(tmp_path):
    (tmp_path / "hydra_plugins").mkdir()
    (tmp_path / "hydra_plugins/fixed.py").write_text(SWEEPER)
    job = ["loss=scored", "optim.lr=interval(0.01,1)", "train.skip_limit=0", "hydra.sweep.dir=sweep"]
    command, env = [sys.executable, TRAIN, "-m", *QUICK, *job, "hydra/sweeper=fixed"], environment(tmp_path)
    assert "Set hydra.sweeper.direction=maximize" in run(command, cwd=tmp_path, env=env, check=False).stderr
    printed = run([*command, "hydra.sweeper.direction=maximize"], cwd=tmp_path, env=env).stdout
    assert re.search(r"RETURNED -inf -[\d.]+ -[\d.]+\n", printed)
    assert re.search(r"1 +optim.lr=0.05 +\S+ +- +- +1 +1 2", printed)  # a repeated point is still one seed

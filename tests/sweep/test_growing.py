import json

import pytest

from harness.config.command import Command
from harness.config.compose import Composer, resolve
from harness.errors import UserError


def names(done):
    return [job["name"] for job in done.jobs.values()]


def test_new_values_and_keys_run_only_the_new_points(sweep, tmp_path):
    sweep(1, "optim.lr=0.05,1e-2")
    before = {path: path.read_bytes() for path in tmp_path.glob("sweep/[01]/*.json*")}
    done = sweep(1, "optim.lr=0.1,0.01,5e-2")
    assert "2 finished and are skipped, 0 continue" in done.stdout
    assert names(done) == ["optim.lr=0.05", "optim.lr=0.01", "optim.lr=0.1"]

    done = sweep(1, "optim.lr=1e-2", "seed=1,0")  # seed=0 was the default
    assert done.stdout.count("\nJob ") == 1
    assert names(done) == [f"optim.lr={lr} seed={seed}" for lr, seed in ((0.05, 0), (0.01, 0), (0.1, 0), (0.01, 1))]
    rows = json.loads((tmp_path / "sweep/sweep.json").read_text())["rankings"][0]["rows"]
    assert {row["name"]: row["jobs"] for row in rows}["optim.lr=0.01"] == [1, 3]
    assert {path: path.read_bytes() for path in before} == before

    for others in (["optim.lr=0.05,0.2"], ["optim.lr=0.2,0.3"]):
        refused = sweep(1, *others, "train.steps=5", check=False)
        assert (refused.returncode, "train.steps (4 -> 5)" in refused.stderr) == (2, True)
    assert not (tmp_path / "sweep/4").exists()


def test_a_setting_that_changes_no_result_is_still_a_point_of_its_own(sweep):
    sweep(1, "seed=0")
    done = sweep(1, "seed=0", "diag=minimal,basic")
    assert (names(done), done.stdout.count("\nJob ")) == (["diag=basic", "diag=minimal"], 1)


@pytest.mark.parametrize(
    "overrides",
    [
        ["loss=dspark,sft", "optim.lr=1e-3,2e-3", "seed=range(2)"],
        ["model.name=HuggingFaceTB/SmolLM2-135M-Instruct,other", "optim.betas=[0.9,0.95],null,[0.8,0.9]"],
        ["+observers.a={x:1},{y:2}", "+observers.b.c=1,null,2"],
        ["+observers.a.x=1,2", "++observers.a={x:3}", "wandb.name='${optim.lr}',b", "optim.lr=1,2"],
    ],
)
def test_jobs_that_share_a_composition_get_what_hydra_gives_each(overrides):
    command = Command(Composer(), overrides, multirun=True)
    for point in command.grid():
        assert resolve(command.config(point)) == Composer().compose(command.task_overrides(point)), point


def test_a_grid_is_composed_once_for_each_choice_of_groups(monkeypatch):
    loaded, load = [], Composer.load
    monkeypatch.setattr(Composer, "load", lambda *arguments: loaded.append(1) or load(*arguments))
    command = Command(Composer(), ["loss=sft,dpo", "seed=range(10)", "optim.lr=range(1,11)"], multirun=True)
    assert (len([command.config(point) for point in command.grid()]), len(loaded)) == (200, 2)


def test_too_many_jobs_are_refused():
    with pytest.raises(UserError, match="more than 10,000 jobs"):
        Command(Composer(), ["seed=range(10000000000)"], multirun=True).grid()

import csv
import json
import re
import shutil
import statistics
import sys

import pytest

from harness.cli.main import main
from harness.io.sweep_folder import SweepFolder
from harness.report.ranking import SweepSummary
from tests.support.launch import OWN, TRAIN, read_lines, run, run_json, run_ranks, wandb_records

SMALL = ["model=tiny", "train.steps=3", "data.eval_max_examples=3", "loader.batch_size=3", "optim.lr=3e-3"]


def results(job):
    rows = read_lines(job / "metrics.jsonl")
    return [{name: value for name, value in row.items() if name.startswith(("train", "eval"))} for row in rows]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    cwd = tmp_path_factory.mktemp("sweep")
    done = run_ranks(2, TRAIN, "-m", "loss=dspark,domino,dpo", "seed=0,1", *SMALL, cwd=cwd)
    (folder,) = cwd.glob("outputs/*/*")
    return folder, done.stdout


def test_jobs_are_grouped_and_named_by_what_differs(sweep):
    folder, output = sweep
    assert re.match(r"Sweep of 6 jobs\n.*\n +Disk +up to [\d.]+ [MG]B", output)
    runs = [next(each["run"] for each in wandb_records(folder / job)[1] if "run" in each) for job in "03"]
    assert [(each["display_name"], each["run_group"]) for each in runs] == [
        ("loss=dspark seed=0", folder.name),
        ("loss=domino seed=1", folder.name),
    ]
    assert runs[0]["run_id"] != runs[1]["run_id"]


def test_like_metrics_are_ranked_over_seeds_in_every_place(sweep):
    folder, output = sweep
    drafts, preferences = json.loads((folder / "sweep.json").read_text())["rankings"]
    assert (drafts["metric"], preferences["metric"]) == ("eval/accepted_length", "eval/reward_accuracy")
    assert sorted(row["name"] for row in drafts["rows"]) == ["loss=domino", "loss=dspark"]
    values = [results(folder / job)[-1]["eval/reward_accuracy"] for job in "45"]
    (row,) = preferences["rows"]
    assert (row["mean"], row["spread"]) == pytest.approx((statistics.mean(values), statistics.stdev(values)))

    assert re.search(rf"Ranked by eval/reward_accuracy.*\n.*\n +1 +loss=dpo +{row['mean']:.4f}", output)
    with (folder / "sweep.csv").open(encoding="utf-8-sig") as file:
        assert float(list(csv.DictReader(file))[-1]["mean"]) == row["mean"]
    assert "loss=domino" in (folder / "report.html").read_text()
    files, _ = wandb_records(folder)
    assert len(json.loads(next(files.rglob("ranking*.json")).read_text())["data"]) == 3


def test_the_summary_is_rebuilt_after_a_kill(sweep, tmp_path):
    folder = shutil.copytree(sweep[0], tmp_path / "sweep", ignore=shutil.ignore_patterns("sweep.*", "wandb", "*.html"))
    main(["report", str(folder)])
    assert (folder / "sweep.csv").read_text() == (sweep[0] / "sweep.csv").read_text()
    assert "loss=domino" in (folder / "report.html").read_text()


def test_a_job_gives_the_same_numbers_as_when_run_alone(sweep, tmp_path):
    run_ranks(2, TRAIN, "loss=domino", "seed=1", *SMALL, "hydra.run.dir=alone", cwd=tmp_path)
    assert results(tmp_path / "alone") == results(sweep[0] / "3")


def test_other_settings_into_the_same_folder_are_refused_before_any_starts(sweep):
    others = ["loss=dspark,domino", "seed=0,2", *SMALL, "train.steps=4", f"hydra.sweep.dir='{sweep[0]}'"]
    done = run_ranks(1, TRAIN, "-m", *others, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert "train.steps (3 -> 4)" in done.stderr


def test_a_sweep_with_several_metrics_has_no_one_best_job(sweep, capsys):
    with pytest.raises(SystemExit):
        main(["export", str(sweep[0])])
    assert re.search(r"Name one of the best: \S+/[0-3] by eval/accepted_length, \S+/[45] by", capsys.readouterr().err)


def test_lower_ranks_first_where_it_is_better_and_names_stay_text(tmp_path):
    def job(number, name, loss, value):
        metric = {"metric": "eval/loss", "higher_is_better": False}
        return {"job": number, "name": name, "loss": loss, "value": value, "margin": None, **metric}

    jobs = [job(0, "+a=1", "sft", 2.0), job(1, "+a=2", "sft", 1.0), job(2, "x", "own", 0.0), job(3, "y", "sft", None)]
    SweepSummary(SweepFolder(tmp_path), jobs).save()
    with (tmp_path / "sweep.csv").open(encoding="utf-8-sig") as file:
        rows = [(row["metric"], row["rank"], row["name"]) for row in csv.DictReader(file)]
    assert rows == [
        ("eval/loss of sft", "1", "'+a=2"),
        ("eval/loss of sft", "2", "'+a=1"),
        ("eval/loss of own", "1", "x"),
    ]


def test_a_sweep_declared_in_the_config_into_a_folder_named_by_the_time(tmp_path):
    declared = ["experiment=two_seeds", "hydra.sweep.dir=at${now:%S%f}"]
    output = run_ranks(1, TRAIN, *OWN, "train.steps=1", "wandb.mode=disabled", *declared, cwd=tmp_path).stdout
    (folder,) = tmp_path.iterdir()
    assert output.startswith("Sweep of 2 jobs")
    assert json.loads((folder / "sweep.json").read_text())["rankings"][0]["rows"][0]["seeds"] == 2


def test_jobs_return_their_metric_and_leave_nothing_behind(tmp_path):
    (tmp_path / "spy.py").write_text(
        "import gc, threading\n"
        "from hydra.experimental.callback import Callback\n"
        "class Spy(Callback):\n"
        "    def on_job_end(self, config, job_return, **_):\n"
        "        import harness.api, harness.trace\n"
        "        modules = sum(issubclass(type(each), harness.api.Loss) for each in gc.get_objects())\n"
        "        ours = [each for each in threading.enumerate() if each.name in ('watchdog', 'wandb')]\n"
        "        print('SPY', job_return.return_value, modules, len(harness.trace._listeners), len(ours))\n"
    )
    spied = ["+hydra.callbacks.spy._target_=spy.Spy", "hydra.sweep.dir=out", "checkpoint.every=2"]
    output = run_ranks(1, TRAIN, "-m", *OWN, "seed=0,1", "train.steps=3", *spied, cwd=tmp_path).stdout
    expected = [f"{results(tmp_path / 'out' / job)[-1]['eval/loss']} 0 0 0" for job in "01"]
    assert re.findall(r"SPY (.*)", output) == expected


@pytest.mark.slow
def test_submitit_runs_jobs_of_two_ranks_in_local_mode(tmp_path):
    launcher = ["hydra/launcher=submitit_local", "hydra.launcher.tasks_per_node=2"]
    output = run([sys.executable, TRAIN, "-m", *OWN, "seed=0,1", "train.steps=3", *launcher], cwd=tmp_path).stdout
    (folder,) = tmp_path.glob("outputs/*/*")
    assert [(run_json(folder / job)["status"], run_json(folder / job)["world_size"]) for job in "01"] == [
        ("finished", 2)
    ] * 2
    assert re.search(r"all seeds +[\d.]+ +±[\d.]+ +[\d.]+ +2 ", output)

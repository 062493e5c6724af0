"""`harness runs`, the quality in `harness compare`, and a sweep in place of a run."""

import csv
import json
import re
import shutil
import statistics

import pytest

from harness.cli.main import main
from harness.report.run_table import differing_keys
from tests.support.launch import TRAIN, read_lines, run_json, run_ranks
from tests.sweep.conftest import QUICK

RATES = ["1e-4", "0.05"]


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """Jobs 0 to 2 have the low rate, and 3 to 5 the better one."""
    cwd = tmp_path_factory.mktemp("finding")
    sweep = [f"optim.lr={','.join(RATES)}", "seed=0,1,2", "sweep.ranks_per_job=1", "hydra.sweep.dir=outputs/sweep"]
    run_ranks(2, TRAIN, "-m", *QUICK, *sweep, cwd=cwd)
    other = ["loss=scored", "train.stop_after=2", "wandb.name='=1+1'", "diag=minimal", "hydra.run.dir=outputs/day/run"]
    run_ranks(1, TRAIN, *QUICK, *other, cwd=cwd)
    return cwd / "outputs"


@pytest.fixture(autouse=True)
def _beside_outputs(outputs, monkeypatch):
    monkeypatch.chdir(outputs.parent)


def printed_json(capsys, *arguments):
    try:
        main([arguments[0], "--json", *map(str, arguments[1:])])
    except SystemExit as ended:
        return json.loads(capsys.readouterr().out) | {"exit": ended.code}
    return json.loads(capsys.readouterr().out) | {"exit": 0}


def losses(outputs):
    return [read_lines(outputs / f"sweep/{job}/metrics.jsonl")[-1]["eval/loss"] for job in range(6)]


def test_runs_are_listed_filtered_and_sorted(outputs, capsys):
    def folders(*options):
        return [run["folder"].removeprefix("outputs/") for run in printed_json(capsys, "runs", *options)["runs"]]

    by_loss = [f"sweep/{job}" for job in sorted(range(6), key=losses(outputs).__getitem__)]
    assert folders("--sort", "quality") == [*by_loss, "day/run"]
    assert folders("--sort", "quality", "--reverse") == [*by_loss[::-1], "day/run"]
    assert folders("--where", "status=stopped,failed") == folders("--where", "loss!=bigram") == ["day/run"]
    assert folders("--where", "optim.lr<1e-3", "--where", "seed>=1", "--sort", "seed") == ["sweep/1", "sweep/2"]
    assert len(folders("--where", "optim.lr=1e-4")) == 3
    main(["runs", "outputs/sweep", "--sort", "folder"])
    heading, first = capsys.readouterr().out.splitlines()[:2]
    assert heading.split() == ["Run", "Status", "Age", "Step", "eval/loss", "seed", "optim.lr"]
    assert re.fullmatch(rf"outputs/sweep/0 +finished +\d+ (s|min) +4 +{losses(outputs)[0]:.4f} +0 +0.0001", first)
    with pytest.raises(SystemExit):
        main(["runs", "--sort", "optim.rl"])
    assert "Did you mean optim.lr?" in capsys.readouterr().err


def test_keys_that_tell_runs_apart_come_first():
    configs = [("sft", 10, 1), ("sft", 10, 2), ("dpo", 20, 1)]
    rows = [{"config": dict(zip(("loss.name", "train.steps", "optim.lr"), each, strict=True))} for each in configs]
    assert differing_keys(rows) == ["loss.name", "optim.lr", "train.steps"]


def test_the_csv_keeps_text_as_text_and_a_damaged_run_is_named(outputs, tmp_path, capsys):
    copy = shutil.copytree(outputs, tmp_path / "copy")
    (copy / "sweep/0/run.json").write_text("{")
    main(["runs", str(copy), "--csv", str(tmp_path / "runs.csv")])
    assert "sweep/0/run.json is not JSON" in capsys.readouterr().err
    with (tmp_path / "runs.csv").open(encoding="utf-8-sig") as file:
        rows = {row["folder"].removeprefix(f"{copy}/"): row for row in csv.DictReader(file)}
    assert (rows["sweep/0"]["status"], rows["day/run"]["wandb.name"]) == ("damaged", "'=1+1")
    assert float(rows["sweep/4"]["quality"]) == losses(outputs)[4]


def test_compare_judges_quality_over_paired_seeds(outputs, capsys):
    low, high = ([f"outputs/sweep/{job}" for job in jobs] for jobs in ("012", "345"))
    found = printed_json(capsys, "compare", "--by", "quality", *low, "--vs", "outputs/sweep")
    differences = [new - old for old, new in zip(losses(outputs)[:3], losses(outputs)[3:], strict=True)]
    mean, margin = statistics.fmean(differences), 4.303 * statistics.stdev(differences) / 3**0.5
    assert (found["quality"]["verdict"], found["quality"]["paired"], found["exit"]) == ("better", True, 0)
    assert found["quality"]["interval"] == pytest.approx([mean - margin, mean + margin])
    assert found["config_difference"]["optim.lr"] == {"a": 1e-4, "b": 0.05}

    def verdict(a, b):
        found = printed_json(capsys, "compare", "--by", "quality", *a, "--vs", *b)
        return found["quality"]["verdict"], found["exit"]

    assert verdict(high, low) == ("worse", 1)
    assert verdict(high[:2], high[1:]) == ("no detectable change", 0)
    assert verdict(low[:1], high[:1]) == ("too few seeds", 3)
    assert verdict(low[:1], ["outputs/day/run"]) == ("not comparable", 3)


def test_commands_take_a_sweep_for_its_best_job(outputs, capsys, tmp_path):
    best = min(range(6), key=losses(outputs).__getitem__)
    main(["export", "outputs/sweep"])
    assert f"outputs/sweep/{best}/export" in capsys.readouterr().out
    assert printed_json(capsys, "phases", "outputs/sweep") == printed_json(capsys, "phases", f"outputs/sweep/{best}")
    found = json.loads(run_ranks(1, "-m", "harness.cli.evaluate", "--json", "outputs/sweep").stdout)
    assert found["eval/loss"] == pytest.approx(losses(outputs)[best])
    run_ranks(1, TRAIN, "repeat=outputs/sweep", f"hydra.run.dir={tmp_path}/again")
    assert read_lines(tmp_path / "again/metrics.jsonl")[-1]["eval/loss"] == losses(outputs)[best]
    run_ranks(1, TRAIN, *QUICK, "init_from=outputs/sweep", f"hydra.run.dir={tmp_path}/next")
    assert f"/sweep/{best}/" in run_json(tmp_path / "next")["init_from"]["origin"]
    assert "is a sweep. To continue it" in run_ranks(1, TRAIN, "resume=outputs/sweep", check=False).stderr

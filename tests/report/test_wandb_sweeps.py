"""An agent, a sweep's upload and the dashboard, with the real client against the loopback server."""

import json
import re
import statistics
import sys

import pytest

from harness.cli.main import main
from harness.losses.config import discover_losses
from harness.report.dashboard import PINNED, USUAL_COORDINATES, sections
from harness.report.wandb_agent import Agent
from tests.support.launch import OWN, OWN_CONF, ROOT, TRAIN, read_lines, run_json, run_ranks, wandb_records
from tests.support.live import paste
from tests.support.wandb_server import KEY

SMALL = [*OWN, "train.steps=4", "optim.lr=0.05"]


def last_loss(run):
    return read_lines(run / "metrics.jsonl")[-1]["eval/loss"]


def test_an_agents_parameters_become_overrides_in_whatever_form_it_passed_them():
    values = {"a": None, "b": "x, y", "c": {"d": True, "e": [1, "f"]}, "g": "1e-3", "h": 2}
    words = ["seed=1", "a=None", "--b=x, y", "c={'d': True, 'e': [1, 'f']}", "g=1e-3", "++h=2"]
    agent = Agent("id", "sweep", values)
    assert agent.without_its_arguments(words) == ["seed=1"]
    assert agent.overrides(words) == ["a=null", "b='x, y'", "c.d=true", 'c.e=[1, "f"]', "g=1e-3", "++h=2"]


@pytest.mark.slow
def test_the_real_agent_drives_the_example_under_torchrun(server, tmp_path):
    server.sweep_file = (ROOT / "examples/wandb_sweep.yaml").read_text()
    trials = {"first": (0.01, "wsd"), "second": (0.001, "cosine")}
    for name, (rate, schedule) in trials.items():
        values = {"optim.lr": {"value": rate}, "optim.schedule": {"value": schedule}}
        server.commands.append({"type": "run", "run_id": name, "program": "harness.train", "args": values})
    paste("wandb agent --count 2 me/project/abc", tmp_path, WANDB_API_KEY=KEY)
    assert server.runs.keys() == trials.keys()
    for name, (rate, schedule) in trials.items():
        run, config = tmp_path / "outputs/wandb-abc" / name, json.loads(server.runs[name]["config"])
        assert (run_json(run)["wandb_id"], run_json(run)["world_size"], server.runs[name]["sweep"]) == (name, 2, "abc")
        assert (config["optim.lr"]["value"], config["optim"]["value"]["schedule"]) == (rate, schedule)
        assert server.summaries[name]["eval/loss"] == last_loss(run)


@pytest.mark.slow
def test_under_an_agent_a_multiruns_jobs_keep_their_ids_and_its_summary_has_the_metric(server, tmp_path, monkeypatch):
    for name, value in {"API_KEY": KEY, "RUN_ID": "trial", "SWEEP_ID": "abc"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    run_ranks(2, TRAIN, "-m", *SMALL, "seed=0,1", "hydra.sweep.dir=sweep", cwd=tmp_path)
    jobs = [tmp_path / "sweep" / job for job in "01"]
    own = {run_json(job)["wandb_id"]: None for job in jobs}
    assert {name: run.get("sweep") or None for name, run in server.runs.items()} == own | {"trial": "abc"}
    assert server.summaries["trial"]["eval/loss"] == pytest.approx(statistics.fmean(map(last_loss, jobs)))


@pytest.mark.slow
def test_one_command_uploads_an_offline_sweep_with_its_names_and_summary(server, tmp_path):
    naming = ["wandb.name='seed ${seed}'", "wandb.group=mine", "hydra.sweep.subdir='s/${seed}'"]
    printed = run_ranks(1, TRAIN, "-m", *SMALL, "seed=0,1", *naming, "hydra.sweep.dir='a b'", cwd=tmp_path).stdout
    (command,) = re.findall(r"wandb sync .*", printed)
    paste(command, tmp_path, WANDB_API_KEY=KEY)
    found = sorted((run["displayName"], run["groupName"]) for run in server.runs.values())
    assert found == [("seed 0", "mine"), ("seed 1", "mine"), ("summary", "mine")]


@pytest.mark.slow
def test_thinned_rows_are_means_also_across_a_resume(tmp_path):
    job = [*SMALL, "train.steps=14", "log.every=4", "eval.every=6", "train.stop_after=9", "hydra.run.dir=run"]
    run_ranks(1, TRAIN, *job, cwd=tmp_path)
    run_ranks(1, TRAIN, "resume=run", cwd=tmp_path)
    steps = read_lines(tmp_path / "run/metrics.jsonl")
    rows = [each["history"]["item"] for each in wandb_records(tmp_path / "run")[1] if "history" in each]
    ends = [row["step"] for row in rows]
    assert (len(steps), ends) == (15, [0, 4, 6, 8, 9, 12, 14])
    for start, row in zip(ends, rows[1:], strict=False):
        mean = statistics.fmean(each["train/loss"] for each in steps[start + 1 : row["step"] + 1])
        assert (row["train/loss"], row.get("quality")) == (pytest.approx(mean), steps[row["step"]].get("eval/loss"))


def listed_panels(capsys, *arguments):
    main(["dashboard", "--dry-run", *map(str, arguments)])
    return capsys.readouterr().out


def test_a_loss_of_ones_own_gets_panels_and_a_sweep_its_coordinates(tmp_path, capsys):
    declared = "Evaluation: scored\n  eval/score: eval/score\n  Training score: train/score\n"
    assert declared in listed_panels(capsys, "--config-dir", OWN_CONF, "--loss", "scored")
    sweep = ["loss=scored", "optim.lr=1e-3,0.1", "wandb.mode=disabled", "hydra.sweep.dir=."]
    run_ranks(1, TRAIN, "-m", *SMALL, *sweep, cwd=tmp_path)
    printed = listed_panels(capsys, tmp_path)
    assert (declared in printed, printed.count(": train/score\n")) == (True, 1)
    assert re.search(r"Other metrics\n(  .*\n)*  eval/tokens: eval/tokens\n", printed)
    assert "Parallel coordinates: optim.lr, quality" in printed


def flat_keys(config, prefix=""):
    for key, value in config.items():
        yield from flat_keys(value, f"{prefix}{key}.") if isinstance(value, dict) else [prefix + key]


@pytest.mark.slow
def test_each_panel_of_the_dashboard_names_what_a_run_logs(tmp_path):
    drill = [
        "diag=full",
        "diag.fault.kind=data",
        "diag.fault.size=0.5",
        "diag.straggler.interval=6",
        "diag.straggler.warmup=0",
    ]
    small = ["model=tiny", "train.steps=27", "loader.batch_size=2", "data.eval_max_examples=8", "hydra.sweep.dir=."]
    losses = ["dspark", "ibot", "sft", "dpo"]
    run_ranks(2, TRAIN, "-m", f"loss={','.join(losses)}", *small, *drill, "diag.straggler.action=trace", cwd=tmp_path)

    def logged(folder):
        rows = (each["history"]["item"] for each in wandb_records(folder)[1] if "history" in each)
        return {key.partition(".")[0] for row in rows for key in row}

    keys = {loss: logged(tmp_path / str(job)) for job, loss in enumerate(losses)}
    for loss in losses:
        for panel in discover_losses()[loss].panels:
            assert any(re.fullmatch(panel.metric, name) for name in keys[loss]), (loss, panel)
    for panel in (panel for section in sections({}).values() for panel in section):
        assert any(re.fullmatch(panel.metric, name) for names in keys.values() for name in names), panel
    assert "sweep/ranking" in logged(tmp_path)
    files, _ = wandb_records(tmp_path / "2")
    table = json.loads(next(files.rglob("autoload/ranks*.json")).read_text())
    assert [row[table["columns"].index("rank")] for row in table["data"]] == [0, 1]
    config = json.loads(paste(f"{sys.executable} -m wandb leet summary {files}", tmp_path).stdout)["config"]
    assert {*PINNED, *(each.key for each in USUAL_COORDINATES)} <= set(flat_keys(config))

"""Choosing W&B's mode, and going online against a loopback stand-in for its server."""

import dataclasses
import json
import queue
import re
import sys
import time

import pytest
import wandb

from harness.cli.main import main
from harness.engine.observer import StepRecord
from harness.errors import UserError
from harness.report.config import WandbConfig
from harness.report.wandb_rows import RowAverager
from harness.report.wandb_run import Identity, WandbRun, choose_mode
from tests.support.launch import environment, run, wandb_records
from tests.support.live import wait_until
from tests.support.wandb_server import KEY

IDENTITY = Identity("abc123", "name", None, "sft", {"seed": 4242})


def config(mode="auto", timeout=30):
    return WandbConfig(mode, "project", None, [], timeout, pictures=False, artifact=False)


def test_without_credentials_it_is_offline_and_never_prompts(server):
    assert choose_mode(config()) == "offline"
    with pytest.raises(UserError, match="wandb login"):
        choose_mode(config("online"))
    assert server.bodies == []


def test_a_login_in_netrc_counts(server, tmp_path):
    (tmp_path / "netrc").write_text(f"machine 127.0.0.1:{server.server_port}\n  login user\n  password {KEY}\n")
    assert choose_mode(config()) == "online"


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_auto_obeys_the_environment(server, monkeypatch, mode):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("WANDB_MODE", mode)
    assert choose_mode(config()) == mode


def log_one_step(folder, settings):
    with WandbRun(settings, choose_mode(settings), folder, IDENTITY) as run:
        run.on_step(StepRecord({"train/loss": 0.625}, step=1))
    return run.next_steps


def test_with_a_key_config_and_metrics_reach_the_server(server, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    assert "Dashboard" in log_one_step(tmp_path, config())
    assert any("UpsertBucket" in body and "4242" in body for body in server.bodies)
    assert any("wandb-history" in body and "0.625" in body for body in server.bodies)


def test_a_server_that_is_down_means_offline(server, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    server.status = 503
    assert "wandb sync" in log_one_step(tmp_path, config(timeout=1))["Upload to W&B"]
    assert "recorded offline" in caplog.text


def test_an_outage_in_mid_run_neither_stops_it_nor_holds_its_end(server, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    with WandbRun(config(timeout=4), "online", tmp_path, IDENTITY) as run:
        wait_until(lambda: run.next_steps)
        server.status = 503
        for step in range(1, 200):
            run.on_step(StepRecord({"train/loss": 1 / step}, step=step))
    assert re.search(r"W&B did not receive all of this run .* wandb sync .*run-", caplog.text)


def test_an_offline_run_syncs(server, monkeypatch, tmp_path):
    upload = log_one_step(tmp_path, config("offline"))["Upload to W&B"]
    assert server.bodies == []
    run([sys.executable, "-m", *upload.split()], cwd=tmp_path, env=environment(WANDB_API_KEY=KEY))
    assert any("UpsertBucket" in body and "4242" in body for body in server.bodies)
    assert any("wandb-history" in body and "0.625" in body for body in server.bodies)


def test_summaries_are_the_best_values_and_the_export_is_an_artifact_on_request(server, tmp_path):
    (tmp_path / "export").mkdir()
    (tmp_path / "export" / "model.safetensors").write_bytes(b"weights")
    with WandbRun(dataclasses.replace(config(), artifact=True), "offline", tmp_path, IDENTITY) as logged:
        logged.best["eval/own"] = "max"
        for step, value in enumerate([0.5, 0.25, 0.75, 0.375]):
            logged.on_step(StepRecord(dict.fromkeys(["eval/loss", "eval/knn_accuracy", "eval/own"], value), step=step))
    _, records = wandb_records(tmp_path)
    metrics = {record["metric"].get("name"): record["metric"] for record in records if "metric" in record}
    best = {name: list(metric["summary"]) for name, metric in metrics.items() if metric.get("summary")}
    assert best == {"eval/loss": ["min"], "eval/knn_accuracy": ["max"], "eval/own": ["max"]}
    assert {metrics[name]["step_metric"] for name in best} == {"step"}
    (artifact,) = (record["artifact"] for record in records if "artifact" in record)
    assert (artifact["name"], "model.safetensors" in json.dumps(artifact)) == ("model-abc123", True)


def test_rows_wait_for_a_burst_or_an_alert_and_keep_their_own_time(server, monkeypatch, tmp_path):
    monkeypatch.setattr("harness.report.wandb_run._BURST_SECONDS", 1e6)
    sent = queue.SimpleQueue()
    with WandbRun(config(), "offline", tmp_path, IDENTITY) as logged:
        monkeypatch.setattr(wandb.Run, "log", lambda _, row, **options: sent.put(row))
        logged.on_step(StepRecord({"train/loss": 1.0}, step=1))
        assert sent.get(timeout=60)["step"] == 1
        logged.on_step(StepRecord({"train/loss": 0.5}, step=2))
        made = time.time()
        with pytest.raises(queue.Empty):
            sent.get(timeout=0.2)
        logged.on_step(StepRecord({"train/loss": 0.25}, alerts=["Rank 1 is slow."], step=3))
        held, alerting = sent.get(timeout=60), sent.get(timeout=60)
        assert (held["step"], alerting["step"]) == (2, 3)
        assert held["_timestamp"] <= made < alerting["_timestamp"]
        logged.on_step(StepRecord({"train/loss": 0.125}, step=4))
    assert sent.get_nowait()["step"] == 4


def test_the_dashboard_is_saved_to_the_account(server, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["dashboard"])
    assert "wandb login" in capsys.readouterr().err
    command = [sys.executable, "-c", "from harness.cli.main import main; main()", "dashboard", "--loss", "dpo"]
    assert "/me/lockstep?nw=" in run(command, cwd=tmp_path, env=environment(WANDB_API_KEY=KEY)).stdout
    (view,) = (json.loads(body)["variables"] for body in server.bodies if "upsertView" in body)
    names = [section["name"] for section in json.loads(view["spec"])["section"]["panelBankConfig"]["sections"]]
    assert names[:7] == ["Training", "Evaluation: DPO", "Throughput", "Ranks", "Memory", "Environment", "Sweep"]
    assert re.search(r'"accessor": ?"c(onfig)?:+optim\.(value\.)?lr".*"accessor": ?"summary:quality"', view["spec"])


def test_any_table_of_an_observer_arrives_and_a_long_one_is_cut_with_a_warning(server, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(wandb.Table, "MAX_ROWS", 3)
    rows = [{"a": 1, "b": "x"}, {"b": 2.5, "a": "y", "c": None}, {"a": [1]}, {"a": 4}]
    tables = {"own/mixed": rows, "own/" + "é, long: " * 15: rows[:1]}
    with WandbRun(config(), "offline", tmp_path, IDENTITY) as logged:
        logged.on_step(StepRecord({"train/loss": 1.0}, tables, step=2**40))
    files, records = wandb_records(tmp_path)
    table = json.loads(next(files.rglob("mixed*.json")).read_text())
    assert table == {"columns": ["a", "b", "c"], "data": [[1, "x", None], ["y", 2.5, None], [[1], None, None]]}
    assert [each["history"]["item"]["_step"] for each in records if "history" in each] == [2**40]
    assert (logged.has_failed, "first 3 of the 4 rows of own/mixed" in caplog.text) == (False, True)


def test_a_thinned_row_leaves_out_skipped_steps_and_keeps_counts_and_tables():
    losses, averager = [1.0, float("nan"), 3.0, 5.0], RowAverager(3)
    records = [
        StepRecord({"train/loss": loss, "train/skipped_steps": int(step > 1)}, step=step)
        for step, loss in enumerate(losses, 1)
    ]
    records[0].tables["own"] = [{"a": 1}]
    ((row, _),) = averager.rows((record, 0.0) for record in records)
    assert (row.step, row.numbers, list(row.tables)) == (3, {"train/loss": 2.0, "train/skipped_steps": 1}, ["own"])
    assert [row.step for row, _ in averager.flush()] == [4]

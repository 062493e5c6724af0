"""`harness control`, and the page of a live run."""

import json
import socket
import time

import pytest

from harness.cli import control
from harness.errors import UserError
from harness.io.requests import RequestInbox
from tests.support.launch import OWN, TRAIN, read_lines, run_json, torchrun_command
from tests.support.live import at_gate, gate, processes_in, wait_until


@pytest.mark.slow
def test_a_live_run_acts_on_each_request_and_keeps_its_page_fresh(tmp_path, capsys):
    folder = tmp_path / "run"
    job = [*OWN, *gate(3), "+observers.pace._target_=parts.Pace", "train.steps=100000", "eval.every=0"]
    job += ["checkpoint.every=0", "checkpoint.keep=9", "wandb.mode=disabled", "hydra.run.dir=run"]
    with at_gate(torchrun_command(2, TRAIN, *job), tmp_path) as process:
        control.main([str(folder), "evaluate", "--wait=0"])
        assert "The run will evaluate when its next step ends." in capsys.readouterr().out
        wait_until((folder / "report.html").exists, seconds=120)
        assert "Still running, at step 2." in (folder / "report.html").read_text()
        (tmp_path / "go").touch()
        for action in ("save", "trace"):
            control.main([str(folder), action, "--wait=100"])
        wait_until(lambda: '"trace"' in (folder / "diag/actions.jsonl").read_text())
        control.main([str(folder), "stop", "--wait=100"])
        assert process.wait() == 0
        assert processes_in(tmp_path) == {}

    steps = {line["action"]: line["step"] for line in read_lines(folder / "diag/actions.jsonl")}
    assert (list(steps), steps["evaluate"]) == (["evaluate", "save", "trace", "stop"], 4)
    assert [row["step"] for row in read_lines(folder / "metrics.jsonl") if "eval/loss" in row] == [0, 4]
    saved = sorted(path.name for path in (folder / "checkpoints").iterdir())
    assert saved == [f"step-{steps[action]:06}" for action in ("save", "stop")]
    assert len(list(folder.glob(f"diag/rank*/profile_step{steps['trace']}.json"))) == 2
    assert (run_json(folder)["status"], run_json(folder)["stopped_by"]) == ("stopped", "harness control")
    assert f"Step {steps['stop']}: saving and stopping, on request." in capsys.readouterr().out
    assert f"Stopped after step {steps['stop']:,}." in (folder / "report.html").read_text()
    with pytest.raises(UserError, match="is not live: its status is stopped"):
        control.main([str(folder), "save"])


def test_a_run_that_looks_killed_is_asked_only_from_another_machine(tmp_path):
    with pytest.raises(UserError, match="is not a run"):
        control.main([str(tmp_path), "stop"])
    (tmp_path / "control").mkdir()
    record = {"version": 1, "status": "running", "hardware": [{"host": socket.gethostname()}]}
    (tmp_path / "run.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match="its status is killed"):
        control.main([str(tmp_path), "stop"])
    (tmp_path / "run.json").write_text(json.dumps(record | {"hardware": [{"host": "elsewhere"}]}))
    control.main([str(tmp_path), "stop", "--wait=0"])
    with RequestInbox(tmp_path / "control") as inbox:  # the resume must not obey it
        time.sleep(0.25)
        assert inbox.pending() == []

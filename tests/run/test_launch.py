"""Whole launches under torchrun, read back as a user would read them."""

import json
import re
import signal
import subprocess
import time

import pytest
import yaml

from harness.losses.draft.files import load_draft
from tests.support.launch import (
    TIMEOUT,
    TRAIN,
    environment,
    read_lines,
    run,
    run_json,
    run_ranks,
    stand_in_torch_npu,
    torchrun_command,
    wandb_records,
    write_lines,
)

SECRET = "s3cr3t-in-the-environment"
LOADED = (
    "torch_backend_autoload setting=unset raw=null raw_truncated=false effective=enabled "
    "torch_imported=true torch_npu_loaded=true"
)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Two epochs of 21 examples, two to a step: 22 steps, with rank 1 empty in the last of each."""
    cwd = tmp_path_factory.mktemp("launch")
    chats = [
        {
            "messages": [
                {"role": "user", "content": f"Count to {n}."},
                {"role": "assistant", "content": str(list(range(n)))},
            ]
        }
        for n in range(2, 26)
    ]
    overrides = [write_lines(cwd / "chats.jsonl", chats), "data.eval_fraction=0.5", "data.eval_max_examples=3"]
    overrides += ["train.epochs=2", "optim.lr=3e-3", "eval.every=10", f"wandb.tags=[{SECRET}]"]
    env = environment(stand_in_torch_npu(cwd / "plugins"), MY_TOKEN=SECRET)
    del env["WANDB_MODE"]  # no credentials either, so `auto` must choose offline by itself
    command = torchrun_command(2, TRAIN, "loss=dspark", "model=tiny", "diag.straggler.interval=11", *overrides)
    done = run(command, cwd=cwd, env=env)
    (folder,) = cwd.glob("outputs/*/*")
    return folder, done.stdout


def test_metrics_have_one_line_per_step_and_held_out_loss_falls(finished):
    rows = read_lines(finished[0] / "metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(23))
    assert [row["step"] for row in rows if "eval/loss" in row] == [0, 10, 20, 22]
    assert rows[-1]["eval/loss"] < rows[0]["eval/loss"]
    assert [row["data/examples"] for row in rows[1:]] == ([2] * 10 + [1]) * 2
    for row in rows[1:]:
        assert row["train/grad_norm"] > 0
        assert row["throughput/tokens_per_second"] == pytest.approx(row["data/tokens"] / row["time/step"])
        assert row["train/loss"] == pytest.approx(
            0.1 * row["train/ce"] + 0.9 * row["train/l1"] + row["train/confidence"], rel=1e-5
        )


def test_each_epoch_sees_every_example_once(finished):
    rows = read_lines(finished[0] / "diag" / "indices.jsonl")
    first, second = ([index for row in rows if row["epoch"] == epoch for index in row["indices"]] for epoch in (0, 1))
    assert len(set(first)) == len(first) == 21
    assert first != second
    assert sorted(first) == sorted(second)


def test_the_folder_says_what_ran(finished):
    folder, _ = finished
    record, config = run_json(folder), yaml.safe_load((folder / "config.yaml").read_text())
    assert (record["status"], record["world_size"], record["backend"], record["precision"]) == (
        "finished",
        2,
        "gloo",
        "fp32",
    )
    assert record["model"] == {"name": "builtin:tiny", "revision": "builtin:tiny"}
    assert (len(record["hardware"]), record["data"]["examples"]) == (2, 24)
    assert record["data"]["fingerprint"]
    assert {"python", "torch", "transformers"} <= record["versions"].keys()
    assert config["diag"]["straggler"]["interval"] == 11
    assert load_draft(folder / "export").architecture.block_size == config["loss"]["block_size"]


def test_no_file_holds_the_secret(finished):
    files = [path for path in finished[0].rglob("*") if path.is_file()]
    assert yaml.safe_load((finished[0] / "config.yaml").read_text())["wandb"]["tags"] == ["REDACTED"]
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []


def test_every_rank_records_autoload(finished):
    folder, _ = finished
    records = run_json(folder)["autoload"]
    assert [(record["rank"], record["torch_npu_loaded"]) for record in records] == [(0, True), (1, True)]
    for rank in (0, 1):
        assert LOADED in (folder / "logs" / f"rank{rank}.log").read_text()
        assert LOADED in (folder / "diag" / f"rank{rank}" / "phases.log").read_text().splitlines()


def test_phases_add_up_to_the_step(finished):
    folder, _ = finished
    text = (folder / "diag" / "rank0" / "phases.log").read_text()
    assert re.match(r"\[stamp\] .*loss=dspark.* commit=", text)
    for row in read_lines(folder / "metrics.jsonl")[1:]:
        spent = dict(re.findall(rf"^step phase=(\w+) start_ns=\d+ dur_ns=(\d+) rank=0 step={row['step']}$", text, re.M))
        assert all(int(spent[phase]) > 0 for phase in ("data", "forward", "backward", "wait", "optimizer"))
        assert sum(map(int, spent.values())) / 1e9 <= row["time/step"]


def test_the_console_shows_progress_and_what_to_do_next(finished):
    folder, output = finished
    assert re.search(r"22/22 +loss [\d.]+ +[\d,]+ tokens/s +[\d:]+ left", output)
    assert output.count("Finished 22 steps") == 1
    assert f"harness decode outputs/{folder.parent.name}/{folder.name}\n" in output
    assert f"wandb sync outputs/{folder.parent.name}/{folder.name}/wandb/offline-run-" in output


def test_the_offline_wandb_run_holds_config_losses_autoload_and_stragglers(finished):
    folder, _ = finished
    files, records = wandb_records(folder)
    config = next(record["run"]["config"]["update"] for record in records if "run" in record)
    history = [record["history"]["item"] for record in records if "history" in record]
    rows, reports = read_lines(folder / "metrics.jsonl"), read_lines(folder / "diag" / "stragglers.jsonl")

    assert (config["loss"]["name"], config["diag"]["straggler"]["interval"]) == ("dspark", 11)
    assert config["autoload"]["torch_npu_loaded"] is True
    assert config["autoload"]["records"] == run_json(folder)["autoload"]
    for key in ("step", "train/loss", "eval/loss"):
        assert [row.get(key) for row in history] == [row.get(key) for row in rows]
    assert [report["step"] for report in reports] == [11, 22]
    for report in reports:
        table = json.loads((files / "files" / history[report["step"]]["stragglers/ranks.path"]).read_text())
        for column in ("rank", "compute_ms", "wait_ms"):
            logged = [row[table["columns"].index(column)] for row in table["data"]]
            assert logged == [rank[column] for rank in report["ranks"]]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Rank 1 crashes in job 0, fails to start job 1, and gets its data late in job 2."""
    cwd = tmp_path_factory.mktemp("sweep")
    fault = [
        "collator=single",
        "collator._target_=tests.support.faults.FaultyConfig",
        "+collator.fault=crash,start,late",
    ]
    small = ["model=tiny", "loss=sft", "loader.batch_size=2", "loader.prefetch=0", "data.eval_fraction=0"]
    timing = ["train.steps=20", "diag.straggler.interval=10", "diag.straggler.warmup=0", "train.timeout=100"]
    command = torchrun_command(2, TRAIN, "-m", *fault, *small, *timing, "autoload=false", "hydra.sweep.dir=sweep")
    return cwd / "sweep", run(command, cwd=cwd, env=environment(stand_in_torch_npu(cwd / "plugins")), check=False)


def test_a_failure_on_one_rank_is_shown_once_and_spares_the_next_job(sweep):
    folder, done = sweep
    records = [run_json(folder / str(job)) for job in range(3)]
    assert [record["status"] for record in records] == ["failed", "failed", "finished"]
    assert records[0]["error"] == "rank 1: ZeroDivisionError: planted on rank 1"
    assert records[1]["error"] == "rank 1: OSError: planted before the start"
    assert done.returncode != 0
    assert (done.stderr.count("Rank 1 failed"), done.stderr.count("Rank 0 failed")) == (2, 0)
    assert "Timed out" not in (folder / "0" / "logs" / "rank0.log").read_text()
    assert [row["step"] for row in read_lines(folder / "0" / "metrics.jsonl")] == [1, 2]
    assert not (folder / "0" / "export").exists()
    assert [record["exit"]["exit_code"] for record in wandb_records(folder / "0")[1] if "exit" in record] == [1]


def test_late_data_is_blamed_on_its_rank_and_not_on_the_rank_that_waits(sweep):
    folder, done = sweep
    first, second = read_lines(folder / "2" / "diag" / "stragglers.jsonl")
    assert (first["suspects"][0]["rank"], first["suspects"][0]["cause"], first["stragglers"]) == (1, "data", [])
    assert [(entry["rank"], entry["cause"]) for entry in second["stragglers"]] == [(1, "data")]
    waiting, late = second["ranks"]
    assert late["data_ms"] >= 60_000
    assert waiting["wait_ms"] > max(waiting["compute_ms"], late["wait_ms"])
    assert "Straggler: rank 1" in done.stdout
    assert any("alert" in record for record in wandb_records(folder / "2")[1])


def test_the_switch_keeps_the_plug_in_out_of_the_workers(sweep):
    for record in run_json(sweep[0] / "2")["autoload"]:
        assert (record["setting"], record["effective"], record["torch_npu_loaded"]) == ("0", "disabled", False)


def test_a_typo_is_printed_once(tmp_path):
    done = run(torchrun_command(2, TRAIN, "optim.lrr=1"), cwd=tmp_path, check=False)
    assert done.returncode != 0
    assert done.stderr.count("Did you mean optim.lr?") == 1
    assert "harness/run" not in done.stderr


def test_a_broken_record_stops_all_ranks_with_one_message(tmp_path):
    (tmp_path / "data.jsonl").write_text('{"text": "fine"}\n{"text": {"a": 5}}\n')
    done = run_ranks(2, TRAIN, "model=tiny", "data.path=data.jsonl", "hydra.run.dir=run", cwd=tmp_path, check=False)
    assert done.returncode != 0
    assert len(re.findall(r"Error: data\.jsonl.*line 2.*text", done.stderr)) == 1
    assert "harness/run" not in done.stderr
    assert run_json(tmp_path / "run")["status"] == "failed"


@pytest.mark.slow
def test_a_signal_to_the_launcher_leaves_a_saved_run_with_its_records_closed(tmp_path):
    command = torchrun_command(
        2, TRAIN, "model=tiny", "train.steps=100000", "data.eval_fraction=0", "hydra.run.dir=run"
    )
    metrics, deadline = tmp_path / "run" / "metrics.jsonl", time.monotonic() + TIMEOUT
    with subprocess.Popen(command, cwd=tmp_path, env=environment(), stdout=subprocess.PIPE, text=True) as launcher:
        while (
            not (metrics.exists() and metrics.stat().st_size)
            and launcher.poll() is None
            and time.monotonic() < deadline
        ):
            time.sleep(0.1)
        launcher.send_signal(signal.SIGTERM)
        output = launcher.communicate(timeout=TIMEOUT)[0]
    last = read_lines(metrics)[-1]["step"]
    assert run_json(tmp_path / "run")["status"] == "stopped"
    assert output.count(f"The run was stopped by SIGTERM. Step {last} is saved.") == 1
    assert (tmp_path / "run" / "checkpoints" / f"step-{last:06}" / "checkpoint.json").exists()
    assert any("exit" in record for record in wandb_records(tmp_path / "run")[1])


def test_diagnostics_leave_the_weights_bit_identical(tmp_path):
    small = ["model=tiny", "loss=sft", "train.steps=4", "data.eval_fraction=0", "wandb.mode=disabled"]
    run_ranks(
        1, TRAIN, "-m", "diag=basic,minimal", *small, "diag.straggler.interval=2", "hydra.sweep.dir=.", cwd=tmp_path
    )
    basic, minimal = ((tmp_path / job / "export" / "model.safetensors").read_bytes() for job in "01")
    assert basic == minimal
    assert [(tmp_path / job / "diag").exists() for job in "01"] == [True, False]

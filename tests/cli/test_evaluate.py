"""`harness evaluate`. tests/run/test_resume.py repeats the last evaluation of every loss family."""

import json
import shutil

import numpy as np
import pytest

from harness.cli.main import main
from tests.support.launch import OWN, OWN_CONF, TRAIN, read_lines, run, run_ranks, write_lines
from tests.support.live import HARNESS

SMALL = ["model=tiny", "train.steps=4", "optim.lr=0.01", "wandb.mode=disabled", "hydra.run.dir=run"]


@pytest.fixture(autouse=True)
def _in_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def evaluate(capsys):
    def command(*arguments):
        main(["evaluate", "--json", *arguments])
        return json.loads(capsys.readouterr().out)

    return command


@pytest.fixture
def refusal(capsys):
    def command(*arguments):
        with pytest.raises(SystemExit):
            main(["evaluate", *arguments])
        return capsys.readouterr().err

    return command


def texts(path, count, field="text"):
    return write_lines(path, [{field: f"Line {number} of {path.stem}."} for number in range(count)])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_a_checkpoint_an_export_and_all_of_other_data(tmp_path, evaluate, refusal):
    texts(tmp_path / "other.jsonl", 90, "body")
    data = [texts(tmp_path / "own.jsonl", 40, "body"), "data.fields.text=body", "data.eval_sets.more=other.jsonl"]
    run_ranks(1, TRAIN, "--config-dir", OWN_CONF, "loss=bigram", *data, *SMALL, "eval.every=2", "checkpoint.every=2")
    rows, before = read_lines(tmp_path / "run/metrics.jsonl"), contents(tmp_path / "run")
    for path, step in (("run", 4), ("run/checkpoints/step-000002", 2)):
        found = evaluate(path)
        assert [found[key] for key in ("step", "eval/loss", "eval/more/loss")] == [
            rows[step][key] for key in ("step", "eval/loss", "eval/more/loss")
        ]
    other = evaluate("run", "data.path=other.jsonl")
    assert (other["eval/examples"], "eval/more/loss" in other) == (90, False)
    assert evaluate("run", "data.eval_path=other.jsonl") == other
    assert evaluate("run", "data.path=own.jsonl")["eval/examples"] == 40
    assert evaluate("run", "data.path=other.jsonl", "data.eval_max_examples=7")["eval/examples"] == 7
    assert "optim.lr does not apply" in refusal("run", "optim.lr=1")
    assert "data.limit does not apply" in refusal("run", "data.path=other.jsonl", "data.limit=3")
    assert "data.path=othr.jsonl" in refusal("run", "data.path=othr.jsonl")
    assert contents(tmp_path / "run") == before

    shutil.rmtree(tmp_path / "run/checkpoints")
    (tmp_path / "own.jsonl").unlink()
    assert evaluate("run", "data.path=other.jsonl")["eval/loss"] == other["eval/loss"]


@pytest.mark.slow
def test_a_run_on_a_users_source_reads_a_file_and_one_without_held_out_data_says_so(tmp_path, evaluate, refusal):
    run_ranks(1, TRAIN, *OWN, *SMALL, "+data.eval_fraction=0")
    assert "has no held-out data" in refusal("run")
    assert evaluate("run", texts(tmp_path / "other.jsonl", 70))["eval/examples"] == 70


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["dpo", "domino loss.draft_vocab_size=50 loss.decode_prompts=1"])
def test_an_export_evaluates_under_fsdp_and_on_other_data(tmp_path, loss, evaluate):
    run_ranks(1, TRAIN, *f"loss={loss}".split(), *SMALL, "data.eval_max_examples=3", "checkpoint.keep_finished=false")
    last = read_lines(tmp_path / "run/metrics.jsonl")[-1]
    found = json.loads(run([*HARNESS, "evaluate", "--json", "--ranks", "2", "run", "parallel=fsdp"]).stdout)
    assert found["eval/loss"] == pytest.approx(last["eval/loss"], rel=1e-4)
    pairs = [{"prompt": f"{number}?", "chosen": f"It is {number}.", "rejected": "No idea."} for number in range(70)]
    answers = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in pairs]
    other = write_lines(tmp_path / "other.jsonl", pairs if loss == "dpo" else answers)
    assert evaluate("run", other)["eval/examples"] == 70


@pytest.mark.slow
def test_other_images_are_classified_by_the_runs_own(tmp_path, evaluate, refusal):
    for name, count in (("own", 40), ("other", 30)):
        images = np.random.default_rng(count).integers(256, size=(count, 16, 16, 3), dtype=np.uint8)
        np.savez(name, images=images, labels=np.arange(count) % 2)
    caps = ["data.eval_max_examples=3", "data.eval_loss_examples=2", "loss.probe.steps=2", "loader.batch_size=8"]
    run_ranks(1, TRAIN, "loss=ibot", "data.path=own.npz", *caps, *SMALL)
    found = evaluate("run", "data.path=other.npz")
    assert (found["eval/examples"], found["eval/knn_queries"]) == (30, 30)
    shutil.rmtree(tmp_path / "run/checkpoints")
    assert "does not hold this loss's weights" in refusal("run")

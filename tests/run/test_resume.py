"""Every loss family, under DDP and FSDP, resumed on the same and on other layouts. A sweep shares each launch."""

import itertools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from harness.cli.main import main
from tests.support.launch import TRAIN, read_lines, run_json, run_ranks

pytestmark = pytest.mark.slow

LOSSES = ("dspark", "sft", "dpo", "ibot")
JOBS = list(itertools.product(LOSSES, ("ddp", "fsdp")))
COMMON = ["model=tiny", "train.steps=4", "checkpoint.every=2", "loader.batch_size=5", "data.eval_max_examples=3"]


def sweep(folder, ranks, parallel, *overrides):
    options = [f"loss={','.join(LOSSES)}", f"parallel={parallel}", "wandb.mode=disabled", f"hydra.sweep.dir={folder}"]
    run_ranks(ranks, TRAIN, "-m", *COMMON, *options, *overrides, cwd=folder.parent)
    return folder


def as_if_killed(whole, copy):
    """In the middle of saving step 4, and of a line."""
    shutil.copytree(whole, copy)
    for job in copy.glob("[0-9]*"):
        (job / "checkpoints/step-000004").rename(job / "checkpoints/.step-4.partial")
        shutil.rmtree(job / "export")
        (job / "run.json").write_text(json.dumps(run_json(job) | {"status": "running"}))
        (job / "metrics.jsonl").write_text((job / "metrics.jsonl").read_text()[:-20])
    return copy


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return sweep(tmp_path_factory.mktemp("resume") / "whole", 3, "ddp,fsdp")


def results(job):
    rows = read_lines(job / "metrics.jsonl")
    return [{name: value for name, value in row.items() if name.startswith(("step", "train", "eval"))} for row in rows]


def weights(folder):
    return torch.cat([weight.flatten() for _, weight in sorted(load_file(folder / "model.safetensors").items())])


def test_the_same_layout_gives_the_uninterrupted_run_bit_for_bit(whole):
    resumed = sweep(as_if_killed(whole, whole.parent / "same"), 3, "ddp,fsdp")
    for number, job in enumerate(JOBS):
        ours, theirs = resumed / str(number), whole / str(number)
        assert run_json(ours)["resumes"][0]["step"] == 2
        assert results(ours) == results(theirs), job
        assert torch.equal(weights(ours / "export"), weights(theirs / "export")), job


@pytest.mark.parametrize("ranks", [1, 2])
def test_another_rank_count_and_the_other_parallel_keep_the_result(whole, ranks):
    resumed = sweep(as_if_killed(whole, whole.parent / f"on{ranks}"), ranks, "fsdp,ddp")
    for number, job in enumerate(JOBS):
        ours, theirs = resumed / str(number), whole / str(number)
        assert (run_json(ours)["world_size"], run_json(ours)["resumes"][0]["step"]) == (ranks, 2)
        assert read_lines(ours / "diag/indices.jsonl") == read_lines(theirs / "diag/indices.jsonl")
        for step, tolerance in ((3, 1e-5), (4, 1e-4)):  # step 4 shows that the optimiser's state came along
            for name in ("train/loss", "train/grad_norm"):
                assert results(ours)[step][name] == pytest.approx(results(theirs)[step][name], rel=tolerance), job
        assert (weights(ours / "export") - weights(theirs / "export")).norm() < 1e-4 * weights(ours / "export").norm()


def test_muon_resumes_bit_for_bit_under_fsdp(tmp_path):
    whole = sweep(tmp_path / "whole", 2, "fsdp", "optim=muon")
    resumed = sweep(as_if_killed(whole, tmp_path / "same"), 2, "fsdp", "optim=muon")
    for number, loss in enumerate(LOSSES):
        assert results(resumed / str(number)) == results(whole / str(number)), loss


@pytest.mark.parametrize("job", JOBS[1::2], ids=str)
def test_evaluating_again_in_one_process_gives_the_last_numbers(whole, job, capsys):
    folder = whole / str(JOBS.index(job))
    main(["evaluate", "--json", str(folder)])
    found, wanted = (
        {key: row[key] for key in row if key.startswith("eval/")}
        for row in (json.loads(capsys.readouterr().out), results(folder)[-1])
    )
    assert found == pytest.approx(wanted, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("job", JOBS, ids=str)
def test_the_last_checkpoint_exports_in_one_process_as_the_run_did(whole, job, tmp_path):
    folder = whole / str(JOBS.index(job))
    main(["export", str(folder / "checkpoints/step-000004"), "--output", str(tmp_path / "out")])
    assert torch.equal(weights(tmp_path / "out"), weights(folder / "export"))


def test_an_unfinished_run_decodes_from_its_newest_checkpoint(whole, tmp_path, capsys):
    killed = as_if_killed(whole, tmp_path / "killed") / "1"
    main(["decode", str(killed), "--json", "--limit", "1", "--max-new-tokens", "6"])
    printed = capsys.readouterr()
    assert json.loads(printed.out)["matches_target"]
    assert "checkpoint of step 2 is used" in printed.err


def test_a_checkpoint_holds_no_frozen_target(whole):
    from harness.engine.checkpoint_state import CheckpointReader

    keys = CheckpointReader(whole / "0/checkpoints/step-000002").read_metadata().state_dict_metadata
    assert {key.split("/")[1].partition(".")[0] for key in keys} == {"draft"}

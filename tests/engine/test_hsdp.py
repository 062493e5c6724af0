"""HSDP on 2 x 2 gloo ranks, and how far layouts differ in bf16."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support.launch import TRAIN, read_lines, run_ranks
from tests.support.scenarios import settings_of, train_all

pytestmark = pytest.mark.slow

HSDP = ["parallel=hsdp", "parallel.shard_size=2"]
TEXT = ["data.max_length=96", "data.overlong=truncate"]
LOSSES = {
    "sft": ["loss=sft", *TEXT],
    "dpo": ["loss=dpo", "loss.activation_checkpointing=true"],
    "dspark": ["loss=dspark", "loss.decode_prompts=0", *TEXT],
    "ibot": ["loss=ibot", "loss.probe.steps=0", "data.bank_max_examples=8"],
}
# Steps of 5 and 2 examples: one rank has two micro-batches, and then two ranks, a whole group, are empty.
STEPS = ["data.limit=7", "loader.batch_size=5", "train.epochs=1", "optim.lr=0", "data.eval_max_examples=3"]
LAYOUTS = {
    "fp32/ddp": (4, ["loader.micro_batch_size=1"]),
    "fp32/hsdp": (4, ["loader.micro_batch_size=1", *HSDP]),
    "bf16/alone": (1, []),
    "bf16/ddp": (4, ["loader.micro_batch_size=1"]),
    "bf16/hsdp": (4, ["loader.micro_batch_size=1", *HSDP]),
    "bf16/three": (3, ["loader.micro_batch_size=1", "parallel=fsdp"]),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, found = tmp_path_factory.mktemp("hsdp"), {}
    for count in (1, 3, 4):
        scenarios = {
            f"{loss}/{name}": settings_of(*LOSSES[loss], *STEPS, f"train.precision={name[:4]}", *layout)
            for loss in LOSSES
            for name, (ranks, layout) in LAYOUTS.items()
            if ranks == count
        }
        found |= train_all(scenarios, count, folder)
    return found


def assert_agree(ours, theirs, *, loss, gradient):
    assert [numbers["data/examples"] for numbers in ours.numbers[1:]] == [5, 2]
    for step in (1, 2):
        assert ours.numbers[step]["train/loss"] == pytest.approx(theirs.numbers[step]["train/loss"], rel=loss)
        expected = theirs.gradients[step - 1]
        assert (ours.gradients[step - 1] - expected).norm() < gradient * expected.norm()


@pytest.mark.parametrize("loss", LOSSES)
def test_hsdp_gives_the_results_of_ddp(runs, loss):
    ours, theirs = runs[f"{loss}/fp32/hsdp"], runs[f"{loss}/fp32/ddp"]
    assert_agree(ours, theirs, loss=1e-5, gradient=1e-5)
    assert ours.numbers[2]["eval/loss"] == pytest.approx(theirs.numbers[2]["eval/loss"], rel=1e-5)


@pytest.mark.parametrize("layout", ["hsdp", "three"])
@pytest.mark.parametrize("loss", LOSSES)
def test_in_bf16_the_same_micro_batches_give_the_same_gradient_on_any_layout(runs, loss, layout):
    """So nothing of ours rounds to bfloat16 by the layout: what remains comes from each pass's own products."""
    limit = 1e-3 if loss == "ibot" else 1e-5  # the order of Sinkhorn's float32 sums can tip a later rounding
    assert_agree(runs[f"{loss}/bf16/{layout}"], runs[f"{loss}/bf16/ddp"], loss=1e-5, gradient=limit)


@pytest.mark.parametrize("loss", LOSSES)
def test_in_bf16_other_micro_batches_stay_within_the_stated_bound(runs, loss):
    assert_agree(runs[f"{loss}/bf16/hsdp"], runs[f"{loss}/bf16/alone"], loss=1e-3, gradient=1e-2)


def test_a_run_goes_from_hsdp_through_other_layouts_and_back(tmp_path):
    job = ["loss=sft", "model=tiny", *TEXT, "train.steps=8", "loader.batch_size=3", "wandb.mode=disabled"]
    run_ranks(1, TRAIN, *job, "hydra.run.dir=whole", cwd=tmp_path)
    run_ranks(4, TRAIN, *job, *HSDP, "train.stop_after=2", "hydra.run.dir=parts", cwd=tmp_path)
    for ranks, overrides in (
        (3, ["parallel=fsdp", "train.stop_after=4"]),
        (2, ["parallel=ddp", "train.stop_after=6"]),
        (4, HSDP),
    ):
        run_ranks(ranks, TRAIN, "resume=parts", *overrides, cwd=tmp_path)
    ours, theirs = (read_lines(tmp_path / name / "metrics.jsonl")[1:] for name in ("parts", "whole"))
    assert [row["train/loss"] for row in ours] == pytest.approx([row["train/loss"] for row in theirs], rel=1e-5)
    ours, theirs = (
        {
            name: weight
            for file in tmp_path.glob(f"{run}/export/*.safetensors")
            for name, weight in load_file(file).items()
        }
        for run in ("parts", "whole")
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)

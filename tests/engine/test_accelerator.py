"""On CUDA or an NPU: `scripts/test -m accelerator`. `HARNESS_TEST_DEVICE=cpu` runs them without one.

Run as a script, this is the worker of two ranks.
"""

import dataclasses
import json
import os
import shutil
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from harness.config.check import check
from harness.distributed.rendezvous import device_type, join_world
from harness.distributed.world import DP, World
from harness.run.build import build_trainer, prepare_data
from harness.run.config import Config
from tests.support.launch import TRAIN, read_lines, run, run_json, torchrun_command
from tests.support.scenarios import History, settings_of, train

ASKED = os.environ.get("HARNESS_TEST_DEVICE")
KIND = device_type(ASKED or "auto")
DEVICE = torch.device("cpu") if KIND == "cpu" else torch.device(KIND, 0)
DEVICES = 1 if KIND == "cpu" else torch.accelerator.device_count()
LOSSES = ["dspark", "domino", "sft", "dpo", "ibot"]
pytestmark = [pytest.mark.accelerator, pytest.mark.skipif(KIND == "cpu" and not ASKED, reason="needs CUDA or an NPU")]


def one_step(loss, *overrides):
    small = ["loss.probe.steps=0", "data.bank_max_examples=8"] if loss == "ibot" else ["data.max_length=256"]
    return settings_of(
        f"loss={loss}", "train.steps=1", "loader.batch_size=3", "data.eval_max_examples=2", *small, *overrides
    )


def assert_agree(ours, theirs, *, loss, gradient):
    assert ours.numbers[1]["train/loss"] == pytest.approx(theirs.numbers[1]["train/loss"], rel=loss)
    assert (ours.gradients[0].cpu() - theirs.gradients[0].cpu()).norm() < gradient * theirs.gradients[0].norm().item()


@pytest.mark.parametrize("loss", LOSSES)
def test_a_plain_step_agrees_with_the_cpu(loss):
    on_device = train(one_step(loss, "train.precision=fp32", "train.fast_paths=false"), World(device=DEVICE))
    assert_agree(on_device, train(one_step(loss)), loss=1e-3, gradient=1e-2)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_bf16_step_takes_its_fast_paths_and_agrees_with_the_cpu(loss, caplog):
    on_device = train(one_step(loss, "train.precision=bf16"), World(device=DEVICE))
    assert "plain, slower form" not in caplog.text
    assert_agree(on_device, train(one_step(loss)), loss=2e-2, gradient=5e-2)


@pytest.mark.skipif(KIND != "cuda", reason="only CUDA reports its syncs")
@pytest.mark.parametrize("loss", LOSSES)
def test_a_step_has_one_host_sync(loss):
    config = check(Config, one_step(loss, "loader.micro_batch_size=2"))
    trainer = build_trainer(config, prepare_data(config, World(device=DEVICE)))
    (share,) = trainer.training.loader.iterate(trainer.training.plan.steps(1))
    trainer.train_step(1, iter([share]))  # compiles
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            trainer.train_step(1, iter([share]))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    syncs = [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]
    assert len(syncs) == 1, syncs


def two_ranks_settings(loss, parallel):
    return one_step(loss, "train.precision=bf16", "train.fast_paths=false", f"parallel={parallel}")


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_agree_with_one(parallel, tmp_path):
    run(torchrun_command(2, __file__, tmp_path, parallel))
    for loss, fields in torch.load(tmp_path / "histories.pt").items():
        alone = train(two_ranks_settings(loss, parallel), World(device=DEVICE))
        assert_agree(History(**fields), alone, loss=5e-3, gradient=3e-2)


def test_a_run_goes_on_from_a_checkpoint_as_if_never_stopped(tmp_path):
    """The save of step 2 overlaps step 3, and that is the one resumed from."""
    job = [TRAIN, "loss=sft", "model=tiny", "train.steps=4", "optim.lr=1e-2", f"train.device={KIND}", "diag=full"]
    job += ["checkpoint.every=2", "wandb.mode=disabled", "train.fast_paths=false", "data.eval_max_examples=2"]
    run(torchrun_command(min(2, DEVICES), *job, "hydra.run.dir=."), cwd=tmp_path)
    whole = read_lines(tmp_path / "metrics.jsonl")
    for finished in (*tmp_path.glob("checkpoints/step-*4"), tmp_path / "export"):
        shutil.rmtree(finished)
    (tmp_path / "run.json").write_text(json.dumps(run_json(tmp_path) | {"status": "stopped"}))
    run(torchrun_command(min(2, DEVICES), TRAIN, "resume=.", "parallel=fsdp"), cwd=tmp_path)
    assert [resume["step"] for resume in run_json(tmp_path)["resumes"]] == [2]
    resumed = read_lines(tmp_path / "metrics.jsonl")
    assert [row["train/loss"] for row in resumed[3:]] == pytest.approx(
        [row["train/loss"] for row in whole[3:]], rel=5e-3
    )


def test_a_hang_is_named(tmp_path):
    drill = ["diag.fault.kind=hang", "diag.fault.step=3", "diag.watchdog.timeout=15", "hydra.run.dir=."]
    job = ["loss=sft", "model=tiny", f"train.device={KIND}", "train.fast_paths=false", "wandb.mode=disabled"]
    run(torchrun_command(min(2, DEVICES), TRAIN, *job, *drill), cwd=tmp_path, check=False)
    assert json.loads((tmp_path / "diag" / "hang_report.json").read_text())["culprits"] == [0]


if __name__ == "__main__":
    with join_world(KIND if DEVICES > 1 else "cpu", 120) as joined:
        world = joined
        if DEVICES == 1:  # NCCL refuses two ranks on one device, so they share it through gloo
            mesh = DeviceMesh.from_group(dist.group.WORLD, KIND, mesh_dim_names=(DP,))
            world = World.on_mesh(mesh, DEVICE, joined.store, joined.timeout)
        found = {loss: dataclasses.asdict(train(two_ranks_settings(loss, sys.argv[2]), world)) for loss in LOSSES}
        if world.is_main:
            torch.save(found, Path(sys.argv[1]) / "histories.pt")

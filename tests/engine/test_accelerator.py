"""On CUDA or an NPU: `scripts/test -m accelerator`."""

import json
import shutil

import pytest
import torch

from harness.distributed.rendezvous import device_type
from harness.distributed.world import World
from tests.support.launch import TRAIN, read_lines, run, run_json, torchrun_command
from tests.support.scenarios import settings_of, train

DEVICE = device_type("auto")
LOSSES = ["dspark", "domino", "dflash", "sft", "dpo", "ibot"]
pytestmark = [pytest.mark.accelerator, pytest.mark.skipif(DEVICE == "cpu", reason="needs CUDA or an NPU")]


def ranks():
    return min(2, torch.accelerator.device_count())


@pytest.mark.parametrize("loss", LOSSES)
def test_a_step_agrees_with_the_cpu(loss):
    settings = settings_of(f"loss={loss}", "train.steps=1", "train.precision=fp32", "data.eval_max_examples=4")
    on_cpu, on_device = train(settings), train(settings, World(device=torch.device(DEVICE, 0)))
    assert on_device.numbers[1]["train/loss"] == pytest.approx(on_cpu.numbers[1]["train/loss"], rel=1e-3)
    assert (on_device.gradients[0].cpu() - on_cpu.gradients[0]).norm() < 1e-2 * on_cpu.gradients[0].norm()


def test_every_loss_resumes_under_the_other_parallel_in_bf16(tmp_path):
    jobs = [TRAIN, "-m", f"loss={','.join(LOSSES)}", "model=tiny", "train.steps=6", "diag=full"]
    run(torchrun_command(ranks(), *jobs, "parallel=ddp", "train.stop_after=3", "hydra.sweep.dir=a"), cwd=tmp_path)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for folder, parallel in (("a", "ddp"), ("b", "fsdp")):
        run(torchrun_command(ranks(), *jobs, f"parallel={parallel}", f"hydra.sweep.dir={folder}"), cwd=tmp_path)
    for job in map(str, range(len(LOSSES))):
        assert run_json(tmp_path / "b" / job)["precision"] == "bf16"
        one, other = (read_lines(tmp_path / folder / job / "metrics.jsonl")[-1]["train/loss"] for folder in "ab")
        assert other == pytest.approx(one, rel=0.02)


def test_a_hang_is_named(tmp_path):
    drill = ["diag.fault.kind=hang", "diag.fault.step=3", "diag.watchdog.timeout=20", "hydra.run.dir=."]
    run(torchrun_command(ranks(), TRAIN, "loss=sft", "model=tiny", *drill), cwd=tmp_path, check=False)
    assert json.loads((tmp_path / "diag" / "hang_report.json").read_text())["culprits"] == [0]

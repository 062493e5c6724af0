"""Saving while training goes on."""

import sys
import threading
from unittest.mock import Mock, call

import pytest
import torch
from torch.testing import assert_close

from harness.config.check import check
from harness.distributed.staging import HostCopy
from harness.distributed.world import World
from harness.engine.checkpoint_state import tensors_of
from harness.engine.checkpointing import restore
from harness.engine.saver import AsyncSaver
from harness.io.checkpoints import CheckpointDir
from harness.run.build import build_trainer, prepare_data
from harness.run.config import Config
from harness.trace import Listener, listening
from tests.support.launch import run_ranks
from tests.support.live import SMALL
from tests.support.scenarios import settings_of


@pytest.fixture
def saving(tmp_path):
    """A trainer after its first step, with a buffer that counts forward passes; its saver; and its next step."""

    def step():
        trainer.train_step(trainer.done + 1, shares)

    def count(loss, _inputs):
        loss.passes.add_(1)

    config = check(Config, settings_of("loss=sft", "loader.batch_size=1", "loader.prefetch=0", "optim.lr=1e-2"))
    trainer = build_trainer(config, prepare_data(config, World()))
    trainer.loss.register_buffer("passes", torch.zeros(()))
    trainer.loss.register_forward_pre_hook(count)
    shares = trainer.training.loader.iterate(trainer.training.plan.steps(3))
    step()
    return trainer, AsyncSaver(trainer, CheckpointDir(tmp_path), CheckpointDir(tmp_path / "spare"), lambda: None), step


def test_only_the_next_update_waits_for_a_slow_copy_and_the_saved_step_is_kept(saving, tmp_path, monkeypatch):
    class Scopes(Listener):
        def enter(self, name):
            opened.append(name)
            if name == "checkpoint":
                threading.Timer(0.1, go.set).start()  # time for an update that did not wait

    (trainer, saver, step), go, opened, copy = saving, threading.Event(), [], HostCopy.run
    monkeypatch.setattr(HostCopy, "run", lambda self: go.wait(20) and copy(self))
    saved = {key: tensor.clone() for key, tensor in tensors_of(trainer.loss, trainer.optimizer).items()}
    saver.save({"evaluation": {}})
    with listening(Scopes()):
        step()
    assert opened.index("backward") < opened.index("optimizer") < opened.index("checkpoint")
    assert (saver.wait(), trainer.loss.passes) == (None, 2)

    (checkpoint,) = CheckpointDir(tmp_path).checkpoints()
    restore(trainer, checkpoint)
    assert trainer.done == 1
    assert_close(tensors_of(trainer.loss, trainer.optimizer), saved, rtol=0, atol=0)


def test_checksums_are_right_without_reading_back(saving, tmp_path, monkeypatch):
    _, saver, _ = saving
    with monkeypatch.context() as patch:
        patch.setattr("harness.io.checkpoints.describe_file", None)
        saver.save({"evaluation": {}})
        assert saver.wait() is None
    (checkpoint,) = CheckpointDir(tmp_path).checkpoints()
    assert (sorted(checkpoint.manifest()["files"]), checkpoint.damage()) == ([".metadata", "__0_0.distcp"], None)


def test_a_copy_that_fails_is_reported_and_holds_up_no_step(saving, monkeypatch):
    _, saver, step = saving
    monkeypatch.setattr(HostCopy, "run", Mock(side_effect=RuntimeError("out of memory")))
    saver.save({"evaluation": {}})
    step()
    assert "could not copy its state to the host (out of memory)" in saver.wait().message


@pytest.mark.slow
def test_a_copy_that_fails_on_one_rank_ends_the_save_on_all(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os\n"
        "from harness.cli.train import main\n"
        "from harness.distributed.staging import HostCopy\n"
        "if os.environ['RANK'] == '1':\n"
        "    HostCopy.run = lambda _: 1 / 0\n"
        "main()\n"
    )
    job = [*SMALL, "parallel=fsdp", "train.stop_after=2", "train.timeout=60", "wandb.mode=disabled"]
    printed = run_ranks(2, "script.py", *job, cwd=tmp_path, check=False).stderr
    assert (printed.count("rank 1 could not copy its state"), "Traceback" in printed) == (1, False)


def test_on_an_accelerator_the_copies_go_on_a_side_stream_that_follows_the_current_one(monkeypatch):
    fake = Mock()
    fake.Stream.return_value = fake.side
    fake.accelerator.current_stream.return_value = "current"
    monkeypatch.setattr(sys.modules[HostCopy.__module__], "torch", fake)
    copy = HostCopy([fake.tensor], device := torch.device("cuda", 1))
    assert fake.mock_calls[-1] == call.side.wait_stream("current")
    fake.Stream.assert_called_once_with(device)
    fake.reset_mock()
    copy.run()
    assert fake.mock_calls == [
        call.accelerator.set_device_index(fake.side.device_index),
        call.accelerator.set_stream(fake.side),
        call.tensor.to("cpu", non_blocking=True, copy=True),
        call.side.synchronize(),
    ]

"""What can be shown of accelerators without one."""

import contextlib
import copy
import os
from datetime import timedelta
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from harness.config.check import check
from harness.distributed import rendezvous
from harness.distributed.rendezvous import BACKENDS, device_type
from harness.distributed.tensors import move
from harness.distributed.world import World
from harness.engine.metrics import MetricAccumulator, StepCounts, step_loss
from harness.errors import UserError
from harness.losses.draft.loss import DraftLoss
from harness.losses.draft.target import Target
from harness.run.build import parallelize, prepare_data
from harness.run.config import Config
from tests.support.scenarios import settings_of
from tests.support.text import a_step

META = torch.device("meta")


@pytest.mark.parametrize(
    "overrides",
    [
        "loss=dspark loss.draft_vocab_size=99",
        "loss=dspark loss.markov_head_type=rnn",
        "loss=domino",
        "loss=dpace",
        "loss=dflash2 loss.sliding_window=9",
        "loss=eagle3 loss.draft_vocab_size=99 loss.row_loss=lk loss.train_lm_head=true",
        "loss=sft collator.fixed_length=true",
        "loss=dpo loss.variant=simpo loss.sft_weight=1",
    ],
)
def test_a_micro_batch_stays_on_its_device_and_never_waits_for_it(overrides, monkeypatch):
    """The meta device holds no values: reading one on the host fails, and so does mixing it with the CPU."""
    config = check(Config, settings_of(*overrides.split()))
    context = prepare_data(config, World())
    loss = parallelize(config.loss.build(context), World()).module.to(META)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    if isinstance(loss, DraftLoss):
        monkeypatch.setattr("harness.losses.draft.taps.LayerTaps.check", lambda _: None)
        model, taps = copy.deepcopy(loss.target.model).to(META), loss.draft.architecture.target_layer_ids
        loss.target = Target(model, taps, needs_last_state=True)
        loss.head = type(loss.head)(model.head, loss.draft.tokens, None, row_loss=config.loss.row_loss)

    (batch,) = next(context.training.loader.iterate(context.training.plan.steps(1))).batches
    ready, metrics = loss.prepare_batch(batch, a_step()), MetricAccumulator()
    metrics.expect(counts := StepCounts.reduce([batch], [ready], World()))
    output = loss(move(ready.inputs, META))
    metrics.add(output, real=True)
    step_loss(output.terms, counts, real=True).backward()
    assert all(parameter.grad.is_meta for parameter in loss.trainable())


@pytest.mark.parametrize(("found", "backend"), [(None, "gloo"), ("cuda", "nccl"), ("npu", "hccl"), ("mps", "gloo")])
def test_the_backend_follows_the_device(found, backend, monkeypatch):
    accelerator = found and type("Device", (), {"type": found})
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: accelerator)
    assert (BACKENDS[device_type("auto")], device_type("cpu")) == (backend, "cpu")
    with pytest.raises(UserError, match="not available here"):
        device_type("npu" if found == "cuda" else "cuda")


@pytest.mark.parametrize(("devices", "local_rank", "warnings"), [(2, "0", 1), (2, "1", 0), (0, "0", 0)])
def test_an_old_driver_is_named_once_where_there_are_devices(devices, local_rank, warnings, monkeypatch, caplog):
    cuda = torch.device("cuda")
    monkeypatch.setattr(
        torch.accelerator, "current_accelerator", lambda check_available: None if check_available else cuda
    )
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: devices)
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=RuntimeError("The driver is too old.\nframe #0")))
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    rendezvous._warn_once.cache_clear()
    assert (device_type("cpu"), device_type("auto", warns=False), caplog.messages) == ("cpu", "cpu", [])
    assert device_type("auto") == device_type("auto") == "cpu"
    ending = "2 cuda devices but cannot start: The driver is too old."
    assert [message.endswith(ending) for message in caplog.messages] == [True] * warnings
    with pytest.raises(UserError, match="too old" if devices else "Did you mean"):
        device_type("cuda")


def test_the_default_group_gets_the_device_and_gloo_groups_do_not(monkeypatch):
    def init_process_group(backend, device_id, **options):
        asked.append((backend, device_id))
        real("gloo", **options)
        dist.group.WORLD.bound_device_id = torch.device("meta", 1)  # which gloo lacks, as it does an NPU

    asked, real, npu = [], dist.init_process_group, Mock(type="npu")
    monkeypatch.setattr(dist, "init_process_group", init_process_group)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    rendezvous._init_default_group(npu, dist.HashStore(), 0, 1, timedelta(seconds=10))
    try:
        assert dist.new_group(backend="gloo").bound_device_id is None
    finally:
        dist.destroy_process_group()
    assert asked == [("hccl", npu)]
    assert int(os.environ["TORCH_HCCL_TRACE_BUFFER_SIZE"]) > 0

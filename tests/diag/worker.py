"""Runs on two ranks under torchrun: trains each scenario of `scenarios.json` into a folder of its name."""

import hashlib
import json
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from harness.diag.watch import StragglerWatch, scope
from harness.distributed.rendezvous import join_world
from harness.io.run_folder import RunFolder
from harness.run.build import build_trainer, prepare_data
from harness.run.diagnostics import build_diagnostics
from harness.run.spec import load_config
from tests.support.delays import pretended_delays

SECONDS_PER_FLOP = 1e-7


def charge_for_work(loss, delay):
    """The tiny model's time hardly follows its work, as a real model's does."""
    prepare = loss.prepare

    def prepare_slowly(batches, step):
        prepared = prepare(batches, step)
        delay(SECONDS_PER_FLOP * sum(each.work for each in prepared))
        return prepared

    loss.prepare = prepare_slowly


def train(folder, overrides, world, delay):
    config = load_config(["model=tiny", "train.device=cpu", *overrides])
    trainer = build_trainer(config, prepare_data(config, world))
    if config.diag.fault.kind:
        charge_for_work(trainer.loss, delay)
    machines = [{"host": "here", "device_name": "cpu"}] * world.size
    observers = list(build_diagnostics(config, trainer, RunFolder(folder).diag, machines, "", ""))
    if folder.name == "broken" and world.rank == 1:
        for observer in observers:
            observer.contribute = lambda: 1 / 0
    records, shares = [], trainer.training.loader.iterate(trainer.training.plan.steps(trainer.steps))
    with ExitStack() as stack:
        for observer in observers:
            stack.enter_context(observer)
        for number in range(1, trainer.steps + 1):
            records.append(trainer.train_step(number, shares))
            for observer in observers:
                observer.on_step(records[-1])

    digest = hashlib.sha256()
    for weight in trainer.loss.state_dict().values():
        digest.update((weight.to_local() if hasattr(weight, "to_local") else weight).numpy().tobytes())
    digests = world.gather(digest.hexdigest())
    if world.is_main:
        folder.mkdir(exist_ok=True)
        steps = [{"numbers": each.numbers, "alerts": each.alerts, "pages": [*each.pages]} for each in records]
        (folder / "result.json").write_text(json.dumps({"weights": digests, "steps": steps}))


def own_loop(folder, rank, delay):
    """A user's loop under DDP, in which one function is slow on rank 1."""

    @scope("augment")
    def augment(batch):
        time.sleep(0.15 * rank)  # the part that its peer really waits for
        delay(60 * rank)
        return batch

    model = DistributedDataParallel(nn.Linear(4, 4))
    with StragglerWatch(folder, model, interval=16, warmup=0) as watch:
        for batch in watch.steps([torch.ones(2, 4)] * 32, work=len):
            model(augment(batch)).sum().backward()


def main(root):
    with join_world("cpu", 120) as world, pretended_delays() as delay:
        for name, overrides in json.loads((root / "scenarios.json").read_text()).items():
            if overrides is None:
                own_loop(root / name, world.rank, delay)
            else:
                train(root / name, overrides, world, delay)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

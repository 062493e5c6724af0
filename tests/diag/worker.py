"""Runs on two ranks under torchrun: trains each scenario of `scenarios.json` into a folder of its name."""

import dataclasses
import hashlib
import json
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from harness.diag.drills.faults import Drill
from harness.diag.watch import StragglerWatch, scope
from harness.run.assemble import build_trainer, prepare_data
from harness.run.compose import load_config
from harness.run.diagnostics import Watched, diagnostics
from harness.run.folder import RunFolder
from harness.run.rendezvous import join_world


def train(folder, overrides, world):
    config = load_config(["model=tiny", "train.device=cpu", *overrides])
    trainer = build_trainer(config, prepare_data(config, world))
    watched = Watched(trainer, RunFolder(folder), [{"host": "here", "device_name": "cpu"}] * world.size, "", "")
    observers = [*diagnostics(config.diag, watched), Drill(config.diag.fault, trainer, folder)]
    if folder.name == "broken" and world.rank == 1:
        for observer in observers:
            observer.contribute = lambda: 1 / 0
    records, shares = [], trainer.training.loader.shares(trainer.training.plan.steps(trainer.steps))
    with ExitStack() as stack:
        for observer in observers:
            stack.enter_context(observer)
        for number in range(1, trainer.steps + 1):
            records.append(trainer.train_step(number, shares)[0])
            for observer in observers:
                observer.on_step(records[-1])

    digest = hashlib.sha256()
    for weight in trainer.parallel.loss.state_dict().values():
        digest.update((weight.to_local() if hasattr(weight, "to_local") else weight).numpy().tobytes())
    digests = world.gather(digest.hexdigest())
    if world.is_main:
        folder.mkdir(exist_ok=True)
        steps = [{"numbers": each.numbers, "alerts": each.alerts, "pages": [*each.pages]} for each in records]
        (folder / "result.json").write_text(json.dumps({"weights": digests, "steps": steps}))


def own_loop(folder, rank):
    """A user's loop under DDP, in which one function is slow on rank 1."""

    @scope("augment")
    def augment(batch):
        time.sleep(0.15 * rank)
        return batch

    model = DistributedDataParallel(nn.Linear(4, 4))
    with StragglerWatch(folder, model, interval=16, warmup=2) as watch:
        for batch in watch.steps([torch.ones(2, 4)] * 32, work=len):
            model(augment(batch)).sum().backward()


def main(root):
    limits = dataclasses.replace(load_config(["train.device=cpu"]).train, timeout=120)
    with join_world(limits, job=0) as world:
        for name, overrides in json.loads((root / "scenarios.json").read_text()).items():
            if overrides is None:
                own_loop(root / name, world.rank)
            else:
                # No size makes extra work outweigh a busy machine's pauses, so that drill is timed in processor time.
                now = time.thread_time_ns if name == "work" else time.perf_counter_ns
                with patch("harness.diag.clock.time", SimpleNamespace(perf_counter_ns=now)):
                    train(root / name, overrides, world)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Trains several configs in one launch, since a launch costs seconds, and keeps every step's gradient.

Run as a script, this is the worker.
"""

import dataclasses
import json
import sys
from pathlib import Path

import torch

from harness.config.check import check
from harness.config.compose import Composer
from harness.distributed.rendezvous import join_world
from harness.distributed.tensors import full_tensor
from harness.distributed.world import World
from harness.engine.observer import Observer
from harness.run.build import build_trainer, prepare_data
from harness.run.config import Config
from tests.support.launch import run_ranks


def settings_of(*overrides):
    """SFT and DPO write samples only if `overrides` name them, which saves time."""
    settings = Composer().compose(["model=tiny", "train.device=cpu", *overrides])
    if "samples" in settings["loss"] and not any(each.startswith("loss.sample") for each in overrides):
        settings["loss"]["samples"] = 0
    return settings


@dataclasses.dataclass
class History(Observer):
    numbers: list = dataclasses.field(default_factory=list)  # from step 0
    indices: list = dataclasses.field(default_factory=list)
    tables: list = dataclasses.field(default_factory=list)
    gradients: list = dataclasses.field(default_factory=list)  # from step 1, before clipping
    weights: list = dataclasses.field(default_factory=list)  # from step 0


def train(settings, world=None):
    config = check(Config, settings)
    trainer = build_trainer(config, prepare_data(config, world or World()))
    history, clip, parameters = History(), trainer.optimizer.clip, trainer.loss.trainable()

    def flat(tensors):
        return torch.cat([full_tensor(part).flatten() for part in tensors])

    def keep_gradient_and_clip():
        history.gradients.append(flat(parameter.grad for parameter in parameters if parameter.grad is not None))
        return clip()

    def on_step(record):
        history.numbers.append(record.numbers)
        history.tables.append(record.tables)
        history.indices.append(record.indices)
        history.weights.append(flat(parameter.detach() for parameter in parameters))

    trainer.optimizer.clip, history.on_step = keep_gradient_and_clip, on_step
    trainer.fit([history])
    return history


def train_all(scenarios, ranks, folder):
    """`scenarios` maps a name to settings. Returns rank 0's history of each."""
    if ranks == 1:
        return {name: train(settings) for name, settings in scenarios.items()}
    (folder / "scenarios.json").write_text(json.dumps(scenarios))
    run_ranks(ranks, "-m", "tests.support.scenarios", folder)
    return {name: History(**fields) for name, fields in torch.load(folder / "histories.pt").items()}


def _work(folder):
    scenarios = json.loads((folder / "scenarios.json").read_text())
    with join_world(next(iter(scenarios.values()))["train"]["device"], 120) as world:
        histories = {name: dataclasses.asdict(train(settings, world)) for name, settings in scenarios.items()}
        if world.is_main:
            torch.save(histories, folder / "histories.pt")


if __name__ == "__main__":
    _work(Path(sys.argv[1]))

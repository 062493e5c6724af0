"""Builds a trainer from a config: the data first, so that a mistake shows before any weight is read."""

import dataclasses
from typing import Any

import torch

from harness.data.examples import Dataset
from harness.data.loader import Loader
from harness.data.plan import Plan
from harness.engine.device import DTYPES, precision
from harness.engine.optim import Optimizer
from harness.engine.parallel import parallelize
from harness.engine.trainer import Feed, Trainer
from harness.errors import UserError
from harness.losses.config import Workshop
from harness.models.source import ModelSource
from harness.run.config import Config
from harness.run.footprint import check_memory
from harness.world import World


def prepare_data(config: Config, world: World, *, trains: bool = True) -> Workshop:
    source = ModelSource(config.model)
    collator = config.loss.build_collator(config.collator, source)
    dtype = DTYPES[precision(config.train.precision, world.device)]
    if trains:
        check_memory(config, source, world, dtype)
    splits = config.load_data(source)

    def feed(dataset: Dataset[Any], *, shuffle: bool) -> Feed:
        collator.check_longest(int(dataset.lengths.max(initial=0)))
        plan = Plan(dataset.lengths, dataclasses.replace(config.loader, shuffle=shuffle), config.seed)
        return Feed(plan, Loader(dataset, collator, config.loader, world.rank, world.size, seed=config.seed))

    training, held_out = feed(splits.train, shuffle=config.loader.shuffle), feed(splits.eval, shuffle=False)
    steps = config.train.steps if config.train.epochs is None else training.plan.steps_in(config.train.epochs)
    config.check_length(steps)

    world.meet("reading the data")
    fingerprints = world.gather(splits.fingerprint)
    if odd := [rank for rank, fingerprint in enumerate(fingerprints) if fingerprint != fingerprints[0]]:
        raise UserError(f"Ranks {odd} read other data than rank 0. Give every node the same data.path and tokeniser.")
    shards = config.parallel.kind == "fsdp" and world.size > 1
    cache = config.data.cache_root()
    return Workshop(source, splits, training, held_out, steps, dtype, cache, world, config.seed, shards)


def build_trainer(config: Config, workshop: Workshop) -> Trainer:
    world = workshop.world
    torch.manual_seed(config.seed)  # every rank starts from the same weights
    loss = config.loss.build(workshop).train()  # `from_pretrained` leaves a model in evaluation mode
    world.meet("loading the model")
    if config.train.compile:
        loss.compile_parts()
    parallel = parallelize(loss, config.parallel.kind, world)
    return Trainer(
        parallel,
        Optimizer(loss, config.optim.at_batch_size(config.loader.batch_size), world.device),
        workshop.training,
        workshop.held_out,
        steps=workshop.steps,
        eval_every=config.eval.every,
        seed=config.seed,
        dtype=workshop.dtype,
        skip_limit=config.train.skip_limit,
    )

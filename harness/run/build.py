"""Builds the parts of a run. The data comes first, so that a mistake shows before any weight is read."""

import dataclasses
import gc
import logging
from typing import Any

import torch

from harness.data.batch import Collator
from harness.data.collators import PackedCollator, PaddedCollator, SingleCollator
from harness.data.examples import Dataset, Splits
from harness.data.loader import Loader
from harness.data.mixture import Mixture
from harness.data.plan import Plan
from harness.distributed.device import FastPath, choose_fast_paths, is_simulated
from harness.distributed.matmul import ONEDNN_MATMUL, reset_onednn
from harness.distributed.parallel import DdpParallel, Parallel
from harness.distributed.tensors import DTYPES, WeightShard, precision
from harness.distributed.world import World
from harness.engine.loss import AnyLoss
from harness.engine.optim import Optimizer
from harness.engine.trainer import DataFeed, Trainer
from harness.errors import UserError
from harness.losses.config import BuildContext
from harness.models.probes import CannotPackError
from harness.models.source import ModelSource
from harness.models.structure import packing_problem, padding_problem
from harness.run.config import Config
from harness.run.footprint import check_memory
from harness.run.weights import InitialWeights

log = logging.getLogger(__name__)


def prepare_data(
    config: Config, world: World, *, trains: bool = True, pinned: dict[str, dict[str, str]] | None = None
) -> BuildContext:
    """`pinned` has the revisions of the other models that an earlier run read. The checks here read them too."""
    source = ModelSource(config.model)
    source.pinned = pinned or {}
    collator = config.loss.build_collator(config.collator, source)
    if trains:
        check_memory(config, source, world, DTYPES[precision(config.train.precision, world.device)])
    return build_context(config, world, source, collator, config.load_data(source), trains=trains)


def build_context(
    config: Config, world: World, source: ModelSource, collator: Collator[Any], splits: Splits[Any], *, trains: bool
) -> BuildContext:
    dtype, shards = DTYPES[precision(config.train.precision, world.device)], config.parallel.shards(world.dp_size)

    def feed(dataset: Dataset[Any], *, shuffle: bool = False, mixture: Mixture | None = None) -> DataFeed:
        collator.check_longest(int(dataset.lengths.max(initial=0)))
        plan = Plan(dataset.lengths, dataclasses.replace(config.loader, shuffle=shuffle), config.seed, mixture)
        loader = Loader(
            dataset,
            collator,
            config.loader,
            world.dp_rank,
            world.dp_size,
            seed=config.seed,
            mixture=mixture,
            device=world.device,
        )
        return DataFeed(plan, loader)

    training, held_out = feed(splits.train, shuffle=config.loader.shuffle, mixture=splits.mixture), feed(splits.eval)
    eval_sets = {name: feed(dataset) for name, dataset in splits.eval_sets.items()}
    steps = config.train.steps if config.train.epochs is None else training.plan.steps_in(config.train.epochs)
    config.check_length(steps)

    world.barrier("reading the data")
    fingerprints = world.gather_all(splits.fingerprint)
    if differing := [rank for rank, fingerprint in enumerate(fingerprints) if fingerprint != fingerprints[0]]:
        raise UserError(
            f"Ranks {differing} read other data than rank 0. Give every node the same data.path and tokeniser."
        )
    shard = WeightShard(world.dp_rank % shards, shards) if shards > 1 else None
    on_meta = shards > 1 or not trains  # an export reads no initial weights
    cache = config.data.cache_root()
    parts = (source, splits, training, held_out, steps, dtype, cache, world, config.seed, on_meta, trains, eval_sets)
    target_shards = config.target.shards(world.dp_size, shards)
    context = BuildContext(
        *parts, shard, config.adapter, data=config.data, target=config.target, target_shards=target_shards
    )
    if isinstance(collator, PackedCollator | PaddedCollator):
        if reason := padding_problem(source.config, splits.longest):
            _replace_collator(context, SingleCollator(), f"collator=single is used for {source.name}, since {reason}.")
        elif collator.packs and (reason := packing_problem(source.config)):
            _stop_packing(context, CannotPackError(source.name, reason))
    return context


def _stop_packing(context: BuildContext, why: CannotPackError) -> None:
    if not isinstance(packed := context.training.loader.collator, PackedCollator):  # a user's own cannot be replaced
        raise why
    message = f"collator=padded is used, since {why.name} cannot pack documents: {why.reason}."
    _replace_collator(context, PaddedCollator(packed.max_tokens), message)


def _replace_collator(context: BuildContext, collator: Collator[Any], message: str) -> None:
    """Every text loss gives the same result with each of the built-in ones."""
    for feed in (context.training, context.held_out, *context.eval_sets.values()):
        feed.loader.collator = collator
    if context.world.is_main:
        log.warning("%s", message)


def build_trainer(config: Config, context: BuildContext, initial: InitialWeights | None = None) -> Trainer:
    if config.init_from and not is_simulated():
        initial = initial or InitialWeights.find(config.init_from)
        initial.check_adapter(config.adapter)
        # What a loss caches may depend on its initial weights, as DPO's reference does.
        context = dataclasses.replace(context, cache_root=context.cache_root / "init-from" / initial.digest[:32])
    try:
        return _build_trainer(config, context, initial)
    except CannotPackError as why:  # all ranks probe the same weights
        _stop_packing(context, why)
    context.sharded_models.clear()
    gc.collect()
    return _build_trainer(config, context, initial)


def _build_trainer(config: Config, context: BuildContext, initial: InitialWeights | None) -> Trainer:
    world = context.world
    reset_onednn()
    torch.manual_seed(config.seed)  # every rank starts from the same weights
    loss = config.loss.build(context).train()  # `from_pretrained` leaves a model in evaluation mode
    world.barrier("loading the model")
    choose_fast_paths(fast_paths(loss, world.device), config.train.fast_paths, world, context.dtype)
    if config.train.compile:
        loss.compile_parts()
    parallel = parallelize(loss, world, config.parallel.shards(world.dp_size), context.dtype, initial)
    parallel.needs_equal_passes |= bool(context.sharded_models)
    context.training.loader.equal_passes = parallel.needs_equal_passes
    return Trainer(
        parallel,
        Optimizer(loss, config.optim.at_batch_size(config.loader.batch_size), world.device),
        context.training,
        context.held_out,
        steps=context.steps,
        eval_every=config.eval.every,
        seed=config.seed,
        dtype=context.dtype,
        skip_limit=config.train.skip_limit,
        eval_sets=context.eval_sets,
    )


def fast_paths(loss: AnyLoss, device: torch.device) -> list[FastPath]:
    return [*loss.fast_paths(), *[ONEDNN_MATMUL] * (device.type == "cpu" and not is_simulated())]


def parallelize(
    loss: AnyLoss,
    world: World,
    shards: int = 1,
    dtype: torch.dtype = torch.float32,
    initial: InitialWeights | None = None,
) -> Parallel[AnyLoss]:
    parallel: Parallel[AnyLoss]
    in_bf16 = loss.bf16_modules() if dtype == torch.bfloat16 else []
    if shards == 1:
        parallel = (Parallel if world.dp_size == 1 else DdpParallel)(loss.to(world.device), world, in_bf16)
    else:
        from harness.distributed.fsdp import FsdpParallel  # takes seconds to import

        parallel = FsdpParallel(loss, world, loss.shard_units(), loss.initial_rows, in_bf16, shards)
    if initial:
        initial.weights.load(loss, without=loss.not_inherited)
        world.barrier("loading init_from")
    with torch.no_grad(), parallel.computing():
        loss.check_models()
        loss.start()
    parallel.reshard()
    return parallel

"""How much memory and disk a job needs, from its model's config alone."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from harness.distributed.world import World
from harness.engine.optim import state_bytes
from harness.errors import UserError
from harness.losses.config import Sizes
from harness.models.source import ModelSource
from harness.models.target_config import TargetConfig
from harness.run.config import Config

log = logging.getLogger(__name__)

_WEIGHT = _GRADIENT = 4  # bytes per trained parameter, in float32


def check_memory(config: Config, source: ModelSource, world: World, dtype: torch.dtype) -> None:
    """Activations are left out, so what is refused can never fit. All ranks reach the same decision."""
    shards = config.parallel.shards(world.dp_size)
    state, _ = state_bytes(config.optim, world.device, sharded=shards > 1)
    if (sizes := config.loss.sizes_with(config.adapter, source)) is None:
        return
    world.barrier("reading the model's config")
    available = min(world.gather_all(memory_per_rank(world.device)))
    trained = (_WEIGHT + _GRADIENT + state) * sizes.trained + _WEIGHT * sizes.averaged + dtype.itemsize * sizes.base
    frozen = _frozen_bytes(config.target, sizes, source, dtype, world.dp_size, shards)
    if trained / shards + frozen <= available:
        return
    fixes = []
    for kind in ("sharded", "vllm") if config.loss.has_target else ():
        less = _frozen_bytes(TargetConfig(kind), sizes, source, dtype, world.dp_size, shards)
        if trained / shards + less <= available:
            fixes.append(f"target={kind}" + " target.shard_size=null" * (kind == config.target.kind))
        elif kind == "sharded" and frozen >= available:
            fixes.append("target=sharded on more " + ("machines" if world.device.type == "cpu" else "ranks"))
    if frozen < available and world.device.type != "cpu":
        fixes.append(f"parallel=fsdp on {max(2, -(-trained // (available - frozen)))} ranks or more")
    elif frozen < available:  # the ranks of one machine share its memory
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        fits_sharded = shards == 1 and trained / world.dp_size + frozen <= available
        fixes.append("parallel=fsdp" if fits_sharded else "parallel=fsdp on more machines")
        fixes += ["fewer ranks on each machine"] * (local_ranks > 1 and shards == 1)
    fixes += ["train.precision=bf16, which halves the frozen model"] * (frozen > 0 and dtype == torch.float32)
    raise UserError(
        f"Weights, gradients and optimiser state need {(trained / shards + frozen) / 1e9:,.1f} GB on each rank, "
        f"but a rank has {available / 1e9:,.1f} GB. Use {', or '.join([*fixes, 'a smaller model.name'])}. "
        "`harness estimate` counts activations too, and finds settings that fit."
    )


def _frozen_bytes(
    target: TargetConfig, sizes: Sizes, source: ModelSource, dtype: torch.dtype, ranks: int, trained_shards: int
) -> int:
    """On one rank. A target's embedding and output matrices are always whole."""
    parts = target.shards(ranks, trained_shards)
    if target.kind != "vllm" and parts == 1:
        return dtype.itemsize * sizes.frozen
    matrices = 1 if getattr(source.whole_config, "tie_word_embeddings", False) else 2
    whole = matrices * source.config.vocab_size * source.config.hidden_size
    return dtype.itemsize * (whole + (0 if target.kind == "vllm" else sizes.frozen // parts))


def memory_per_rank(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.get_device_module(device).get_device_properties(device).total_memory
    machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = Path("/sys/fs/cgroup/memory.max")
    container = limit.read_text().strip() if limit.exists() else "max"
    total = min(machine, int(container)) if container.isdecimal() else machine
    return total // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def disk_need(configs: Sequence[Config], *, at_once: int) -> tuple[int, int]:
    """An upper bound in bytes, and the number of jobs whose size is unknown."""
    kept, temporary, unknown = 0, [0], 0
    found: dict[str, tuple[Sizes, int] | None] = {}
    for config in configs:
        if (key := repr((config.model, config.loss, config.adapter, type(config.optim)))) not in found:
            found[key] = _sizes(config)
        if (known := found[key]) is None:
            unknown += 1
            continue
        sizes, state = known
        settings, one = config.checkpoint, (_WEIGHT + state) * sizes.trained + _WEIGHT * sizes.averaged
        stable = config.optim.schedule == "wsd"
        most = settings.keep + 1 + stable  # with the best
        if settings.minutes is None and config.train.epochs is None:
            most = min(most, -(-config.train.steps // settings.every) + stable if settings.every else 0)
        kept += _WEIGHT * sizes.trained + most * one * settings.keep_finished
        temporary.append(one * (1 + most * (not settings.keep_finished)))  # with the one being written
    return kept + sum(sorted(temporary, reverse=True)[:at_once]), unknown


def _sizes(config: Config) -> tuple[Sizes, int] | None:
    """Also the most bytes of optimiser state for a parameter."""
    try:
        sizes = config.loss.sizes_with(config.adapter, ModelSource(config.model))
        if sizes and config.adapter.enabled:
            sizes = sizes._replace(trained=config.adapter.rank * sizes.per_lora_rank)
        return sizes and (sizes, state_bytes(config.optim, torch.device("cpu"), sharded=False)[1])
    except UserError as error:
        log.info("The size of a job is unknown, and the job will say why: %s", error)
        return None

"""Runs one rank's step on fake tensors: the real loss, wrappers and optimiser."""

import gc
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from harness.data.loader import RankBatches
from harness.diag.operators import tensors_in
from harness.distributed.device import Simulation, simulating
from harness.distributed.tensors import local_part, map_tensors
from harness.engine.loss import AnyLoss, Prepared
from harness.engine.metrics import MetricAccumulator
from harness.engine.optim import state_bytes
from harness.engine.trainer import Trainer
from harness.estimate.fake import HostAndDevice, all_reduce_bucket, fake_tensors, fake_world
from harness.estimate.memory import MemoryTracker
from harness.estimate.recorder import StepPart, StepRecorder
from harness.estimate.workload import Workload
from harness.run.build import build_trainer
from harness.run.config import Config
from harness.run.plugins import PluginData
from harness.trace import listening


@dataclass(frozen=True)
class Estimate:
    """Of one rank and one step."""

    ranks: int
    device: str
    precision: str
    shards: int
    micro_batches: int
    micro_batch: dict[str, int]  # the largest of each count
    longest_example: int  # tokens, for text
    parts: dict[str, int]  # bytes, at the peak
    state_bytes: int  # weights, optimiser and all gradients, which need not be there at the peak
    flops: int
    operators: int
    collective_bytes: dict[str, int]  # of the whole tensor that is gathered or reduced
    host_syncs: list[dict[str, Any]]
    fast_paths: list[str]
    notes: list[str]  # where it differs from a real step

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts.values())


def estimate(config: Config, ranks: int) -> Estimate:
    device = Simulation("cuda" if config.train.device == "auto" else config.train.device)
    state_bytes(config.optim, torch.device("cpu"), sharded=config.parallel.shards(ranks) > 1)  # for its refusals
    with simulating(device), fake_world(ranks) as world:
        work, memory = Workload.of(config, world), MemoryTracker()
        recorder = StepRecorder(memory)
        placement = HostAndDevice(recorder.host_sync)
        with fake_tensors(), placement.reading_lists(), memory.tracking_resizes(), recorder, listening(recorder):
            trainer = _build(config, work, memory)
            with placement:
                kept = _measure_prepare(trainer.loss)
                sections = _run(trainer, work, recorder, memory)
    parts = memory.peak()
    parts["activations"] += kept[-1] * max(0, work.micro_batches - 2)
    gradients = sum(local_part(weight).nbytes for weight in trainer.loss.trainable())
    counts = _total(sections, "counts", work.micro_batches)
    return Estimate(
        ranks=ranks,
        device=device.value,
        precision=str(trainer.dtype).removeprefix("torch."),
        shards=config.parallel.shards(ranks),
        micro_batches=work.micro_batches,
        micro_batch=work.largest_counts(),
        longest_example=int(work.context.splits.train.lengths.max()),
        parts=parts,
        state_bytes=parts["weights"] + parts["optimiser"] + gradients,
        flops=counts["flops"],
        operators=counts["operators"],
        collective_bytes=dict(_total(sections, "collective_bytes", work.micro_batches)),
        host_syncs=[
            {"line": line, "count": count} for line, count in _total(sections, "host_syncs", work.micro_batches).items()
        ],
        fast_paths=[path.name for path in trainer.loss.fast_paths() if path.enabled],
        notes=list(_notes(config, device, trainer)),
    )


def _build(config: Config, work: Workload, memory: MemoryTracker) -> Trainer:
    memory.default_part = "frozen_target"  # whatever the loss keeps outside its module tree
    trainer = build_trainer(replace(config, train=replace(config.train, compile=False)), work.context)
    gc.collect()
    for frozen in work.context.sharded_models:  # FSDP allocated its shards
        memory.label(frozen.model.parameters(), "frozen_target")
    memory.label([*trainer.loss.parameters(), *trainer.loss.buffers()], "weights")
    memory.default_part = "temporaries"
    return trainer


def _measure_prepare(loss: AnyLoss) -> list[int]:
    """After each `prepare`, the list gets the bytes on the device that only its last micro-batch holds."""
    prepare, kept = loss.prepare, []

    def measured(*arguments: Any) -> Sequence[Prepared[Any]]:
        prepared = prepare(*arguments)
        first, last = (_storages(prepared[position].inputs) for position in (0, -1))
        kept.append(sum(storage.nbytes() for storage in last - first))
        return prepared

    loss.prepare = measured  # type: ignore[assignment, method-assign]
    return kept


def _storages(inputs: Any) -> set[torch.UntypedStorage]:
    found: set[torch.UntypedStorage] = set()

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.update(part.untyped_storage() for part in tensors_in(tensor, fake=True))
        return tensor

    map_tensors(note, inputs)
    return found


def _run(trainer: Trainer, work: Workload, recorder: StepRecorder, memory: MemoryTracker) -> list[StepPart]:
    """A step that is not the first. Two micro-batches stand for any more: the second finds gradients allocated."""
    trained, optimizer = trainer.loss.trainable(), trainer.optimizer
    first = RankBatches(0, [], [work.longest])
    optimizer.before_step.append(lambda: memory.label((weight.grad for weight in trained), "gradients"))
    if isinstance(ddp := trainer.parallel.wrapped, DistributedDataParallel):
        ddp.register_comm_hook(None, all_reduce_bucket)
        trainer.accumulate(trainer.step_at(1, first), first, MetricAccumulator())  # gradients now lie in its buckets
    else:
        for weight in trained:
            weight.grad = torch.empty_like(weight)
    trainer.optimizer.step(trainer.step_at(1, first))
    trainer.optimizer.zero_grad(free=not trainer.parallel.keeps_gradients)
    states = [each.optimizer.state.values() for each in optimizer.updaters if each.optimizer]
    memory.label(tensors_in([list(own.values()) for state in states for own in state], fake=True), "optimiser")

    memory.reset_peak()
    recorder.sections.clear()
    batches = (
        [work.longest] if work.micro_batches == 1 and work.fullest is work.longest else [work.longest, work.fullest]
    )
    trainer.train_step(1, iter([RankBatches(0, [], batches)]))
    return recorder.sections


def _notes(config: Config, device: Simulation, trainer: Trainer) -> Iterator[str]:
    yield "Only a step's tensors count: not evaluation, the allocator's slack, workspaces or the device's runtime."
    if not isinstance(config.data, PluginData):
        yield "The data is not read. Examples are made up, as large as the config allows."
    if device is not Simulation.CPU:
        yield "Fake tensors follow a CPU's rules for autocast, and its choice of kernels for SDPA and norms."
        if enabled := [path for path in trainer.loss.fast_paths() if path.enabled]:
            yield "Every fast path is taken to pass its probe."
            yield from (path.in_simulation for path in enabled if path.in_simulation)
    if config.train.compile:
        yield "Layers ran uncompiled. With train.compile they need fewer operators, and usually less memory."
    if getattr(config.loss, "feature_cache", False):
        yield "The feature cache is taken to be empty."
    if config.target.kind == "vllm":
        yield "The target's servers are left out, and so is the host's memory for target.prefetch_gb."
    is_sharded = config.parallel.shards(trainer.world.dp_size) > 1 or config.target.shards(trainer.world.dp_size, 1) > 1
    if is_sharded and device is not Simulation.CPU:
        yield "FSDP's streams are not simulated. Where they overlap, a layer's buffers live a little longer."


def _total(sections: Sequence[StepPart], name: str, micro_batches: int) -> Counter[str]:
    """For a step of this many micro-batches of the longest examples."""
    prepare, *passes, update = (getattr(section, name) for section in sections)
    if len(passes) == 1:
        return prepare + passes[0] + update
    # A `prepare` that runs a model does so for each micro-batch.
    total = _times(prepare, micro_batches / 2 if sections[0].counts["flops"] else 1) + update
    if name != "collective_bytes":
        return total + _times(passes[0], micro_batches)
    # The first pass may find weights gathered by `prepare`, and only the last one all-reduces.
    between = Counter({kind: size for kind, size in passes[1].items() if kind != "all_reduce"})
    return total + passes[0] + passes[1] + _times(between, micro_batches - 2)


def _times(counts: Counter[str], factor: float) -> Counter[str]:
    return Counter({name: round(count * factor) for name, count in counts.items()})

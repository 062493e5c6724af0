"""Builds a run's diagnostics from its config."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from harness.data.batch import Batch, TextBatch
from harness.diag.clock import StepClock
from harness.diag.deps.recorder import DepGen
from harness.diag.diagnostic import DiagnosticContext
from harness.diag.failure_locator import FailureLocator
from harness.diag.faults import FaultInjector
from harness.diag.indices import IndexLog
from harness.diag.memory.monitor import MemoryMonitor
from harness.diag.phases.recorder import PhaseLog
from harness.diag.profiler import Profiler
from harness.diag.scopes.recorder import ScopeStats
from harness.diag.stragglers.actions import Rebalance, RecordedDeals, Stop, Trace
from harness.diag.stragglers.monitor import StragglerMonitor
from harness.diag.stragglers.peer_trace import PeerTrace
from harness.diag.sync_gc import SyncedGc
from harness.diag.throughput import Throughput, bf16_peak_tflops
from harness.diag.timeline.recorder import TimelineRecorder
from harness.engine.observer import Observer
from harness.engine.trainer import Trainer
from harness.io.run_folder import DiagDir, RunRecord
from harness.report.page.deps import publish_graph
from harness.report.page.scopes import publish_scopes
from harness.run.config import Config


def build_diagnostics(
    run: Config,
    trainer: Trainer,
    folder: DiagDir,
    machines: list[dict[str, Any]],
    stamp: str,
    autoload_line: str,
    stop_for_straggler: Callable[[], None] = lambda: None,
) -> Iterator[Observer]:
    """In the order in which they must be entered. `stamp` is the command and the commit."""
    config, world, loss = run.diag, trainer.world, trainer.loss
    context, straggler = DiagnosticContext(world, folder, trainer.done, config.traced_steps), config.straggler
    clock, locator = StepClock(world.device, sections=straggler.times_sections), FailureLocator(context, loss)
    monitor = None
    if is_timed := config.phases.enabled or straggler.active:
        yield clock
    if config.phases.enabled:
        yield PhaseLog(context, clock, stamp, autoload_line)
        yield TimelineRecorder(context, clock, straggler.interval)
    if straggler.active:
        hosts = [machine["host"] for machine in machines]
        yield (monitor := StragglerMonitor(context, straggler, clock, hosts, drill=config.fault))
    if config.phases.enabled or config.scope_stats.enabled or config.memory.enabled:
        yield locator
    if config.memory.enabled:
        yield MemoryMonitor(context, trainer, locator, straggler.interval, partial(_less_memory, run, trainer))
    if config.gc.every:  # after the memory monitor, which cannot find the models that `gc.freeze` has hidden
        yield SyncedGc(context, config.gc.every)
    if config.scope_stats.enabled:
        yield ScopeStats(context, config.scope_stats.steps, loss, locator, publish_scopes)
    if config.dep_gen.enabled:
        yield DepGen(context, config.dep_gen.step, loss, publish_graph)
    yield (profiler := Profiler(context, config.profiler.steps if config.profiler.enabled else []))
    tracer = PeerTrace(context, profiler, clock if is_timed else None, trainer.steps, monitor)
    yield tracer

    repeated = RunRecord.open(Path(run.repeat)).folder.diag if run.repeat and world.is_main else None
    yield RecordedDeals(context, trainer, monitor, repeated)
    if monitor and straggler.action == "rebalance" and not run.repeat:
        yield Rebalance(context, monitor, straggler.threshold, trainer)
    elif monitor and straggler.action == "trace":
        yield Trace(context, monitor, tracer)
    elif monitor and straggler.action == "stop":
        yield Stop(context, monitor, trainer.steps, stop_for_straggler)

    if world.is_main:
        if config.indices.enabled:
            yield IndexLog(context)
        known_peak = bf16_peak_tflops(machines[0]["device_name"]) if trainer.dtype == torch.bfloat16 else None
        yield Throughput(world.size, config.peak_tflops or known_peak, context.traced)
    yield FaultInjector(config.fault, trainer, folder)


def _less_memory(config: Config, trainer: Trainer, batch: Batch | None) -> list[str]:
    """Overrides for a run that ran out of memory on `batch`. Those that leave the result as it is come first."""
    examples, tokens = len(batch.index) if batch else 0, batch.input_ids.numel() if isinstance(batch, TextBatch) else 0
    longest = max(span.length for span in batch.spans) if isinstance(batch, TextBatch) else 0
    ranks, is_fixed = trainer.world.dp_size, getattr(config.collator, "fixed_length", False)
    helps = {
        f"loader.micro_batch_size={examples // 2}": examples > 1 and not is_fixed,
        f"collator.max_tokens={max(tokens // 2, longest)}": hasattr(config.collator, "max_tokens") and tokens > longest,
        "loss.activation_checkpointing=true": getattr(config.loss, "activation_checkpointing", None) is False,
        "parallel=fsdp": config.parallel.shards(ranks) < ranks,
        "target=sharded": config.loss.has_target and config.target.kind == "local" and ranks > 1,
        "adapter=lora": config.loss.takes_adapter and trainer.loss.trainable_models() and not config.adapter.enabled,
        f"data.max_length={longest // 2}": examples == 1 and longest > 1,
    }
    return [override for override, does in helps.items() if does]

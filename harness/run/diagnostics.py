"""Which diagnostics watch a run."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from harness.diag.clock import StepClock
from harness.diag.collector import SynchronisedCollector
from harness.diag.config import DiagConfig
from harness.diag.deps.recorder import DepGen
from harness.diag.diagnostic import Post
from harness.diag.indices import IndexLog
from harness.diag.phases.recorder import PhaseLog
from harness.diag.postmortem import Postmortem
from harness.diag.profiler import Profiler
from harness.diag.scopes.recorder import ScopeStats
from harness.diag.stragglers.monitor import StragglerMonitor
from harness.diag.throughput import Throughput, bf16_peak_tflops
from harness.engine.observer import Observer
from harness.engine.trainer import Trainer
from harness.report.page.deps import publish_graph
from harness.report.page.scopes import publish_scopes
from harness.run.folder import RunFolder


@dataclass(frozen=True)
class Watched:
    """What diagnostics may know of a run."""

    trainer: Trainer
    folder: RunFolder
    machines: list[dict[str, Any]]
    stamp: str  # the command and the commit
    autoload_line: str


def diagnostics(config: DiagConfig, run: Watched) -> Iterator[Observer]:
    trainer, world = run.trainer, run.trainer.parallel.world
    post = Post(world, run.folder.diag, trainer.done, config.traced_steps)
    clock = StepClock(world.device, sections=config.straggler.times_sections)
    if config.phases.enabled or config.straggler.active:
        yield clock
    if config.phases.enabled:
        yield PhaseLog(post, clock, run.stamp, run.autoload_line)
    if config.straggler.active:
        yield StragglerMonitor(post, config.straggler, clock, [machine["host"] for machine in run.machines])
    if config.gc.every:
        yield SynchronisedCollector(post, config.gc.every)
    yield from _tracers(config, post, trainer.parallel.loss)
    if world.is_main:
        if config.indices.enabled:
            yield IndexLog(post)
        known_peak = bf16_peak_tflops(run.machines[0]["device_name"]) if trainer.dtype == torch.bfloat16 else None
        yield Throughput(world.size, config.peak_tflops or known_peak, post.traced)


def _tracers(config: DiagConfig, post: Post, loss: nn.Module) -> Iterator[Observer]:
    postmortem = Postmortem(post, loss)
    if config.phases.enabled or config.scope_stats.enabled:
        yield postmortem
    if config.scope_stats.enabled:
        yield ScopeStats(post, config.scope_stats.steps, loss, postmortem, publish_scopes)
    if config.dep_gen.enabled:
        yield DepGen(post, config.dep_gen.step, loss, publish_graph)
    if config.profiler.enabled:
        yield Profiler(post, config.profiler.steps)

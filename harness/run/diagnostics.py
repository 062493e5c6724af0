"""Which diagnostics watch a run."""

from collections.abc import Iterator
from typing import Any

import torch

from harness.diag.clock import StepClock
from harness.diag.config import DiagConfig
from harness.diag.indices import IndexLog
from harness.diag.phases import PhaseLog
from harness.diag.stragglers.monitor import StragglerMonitor
from harness.diag.throughput import Throughput, bf16_peak_tflops
from harness.engine.observer import Observer
from harness.losses.config import Workshop
from harness.run.folder import RunFolder


def diagnostics(
    config: DiagConfig,
    workshop: Workshop,
    folder: RunFolder,
    machines: list[dict[str, Any]],
    stamp: str,
    autoload_line: str,
) -> Iterator[Observer]:
    world = workshop.world
    clock = StepClock(world.device)
    if config.phases.enabled or config.straggler.enabled:
        yield clock
    if config.phases.enabled:
        yield PhaseLog(folder.rank_diag(world.rank) / "phases.log", clock, world.rank, stamp, autoload_line)
    if config.straggler.enabled:
        hosts = [machine["host"] for machine in machines]
        yield StragglerMonitor(folder.diag / "stragglers.jsonl", config.straggler, clock, world, hosts)
    if world.is_main:
        if config.indices.enabled:
            yield IndexLog(folder.diag / "indices.jsonl")
        known_peak = bf16_peak_tflops(machines[0]["device_name"]) if workshop.dtype == torch.bfloat16 else None
        yield Throughput(world.size, config.peak_tflops or known_peak)

"""One of the ranks that `harness verify` launches. Rank 0, or a rank that fails, writes the results."""

import gc
import json
import os
import traceback
from contextlib import closing
from pathlib import Path
from typing import Any

from harness.diag.watchdog.config import WatchdogConfig
from harness.diag.watchdog.testimony import source_line
from harness.diag.watchdog.watch import Watchdog
from harness.engine.config import TrainConfig
from harness.jsonl import JsonLines
from harness.run.compose import Composer
from harness.run.failure import is_broken_collective
from harness.run.rendezvous import join_world
from harness.schema import parse
from harness.verify.layouts import SPREAD, Layout
from harness.verify.trial import Brief, Trial
from harness.world import PeerFailedError, World

FORMAT_VERSION = 1
RESULTS = "results.jsonl"
_PATIENCE_SECONDS = 1800.0
_UNKEYED = "It also draws from the process's own random stream: use step.rng(index, purpose)."


def check(brief: Brief, layout: Layout, world: World, folder: Path) -> dict[str, Any]:
    """The result has a `kind` if something differs, or if this rank raised."""
    trial = None
    try:
        trial = Trial(brief, layout, world, folder)
        result = trial.compare()
    except Exception as error:
        if isinstance(error, PeerFailedError) or is_broken_collective(error):
            raise
        result = _departure(error, layout, world.rank, trial.step if trial else 0)
    if "name" in result and trial and trial.drew_unkeyed:
        result["message"] += f" {_UNKEYED}"
    return {"layout": layout.name, **result}


def _departure(error: Exception, layout: Layout, rank: int, step: int) -> dict[str, Any]:
    frames = [f"{each.filename}:{each.lineno} in {each.name}" for each in traceback.extract_tb(error.__traceback__)]
    empty = ", which had no examples," if step and layout.shares_at(step)[rank] == 0 else ""
    left = " Its peers would wait for it in their next collective." if len(layout.shares) > 1 else ""
    message = f"Rank {rank}{empty} raised at {source_line(frames)}: {type(error).__name__}: {error}"
    return {"step": step, "kind": "rank", "rank": rank, "message": f"{message.rstrip('.')}.{left}"}


def work(folder: Path) -> None:
    brief = Brief.load(folder)
    Composer(config_dir=brief.config_dir).let_targets_import()
    limits = WatchdogConfig(enabled=True, timeout=brief.timeout, patience=_PATIENCE_SECONDS)
    with (
        join_world(parse(TrainConfig, brief.settings["train"]), job=0) as world,
        Watchdog(limits, world, folder, "verify") as watchdog,
        closing(JsonLines(folder / RESULTS, FORMAT_VERSION)) as results,
    ):
        for layout in SPREAD:
            watchdog.step = 0
            result = check(brief, layout, world, folder)
            if result.get("kind") == "rank":
                if world.announce_failure(json.dumps(result)):
                    results.write(result)
                os._exit(1)  # the peers are in a collective, which this breaks
            if world.is_main:
                results.write(result)
            if "kind" in result:
                break
            gc.collect()

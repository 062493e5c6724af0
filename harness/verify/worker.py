"""One of the ranks that `harness verify` launches. Rank 0, or a rank that fails, writes the results."""

import gc
import json
import os
import traceback
from contextlib import closing
from pathlib import Path
from typing import Any

from harness.config.compose import Composer
from harness.diag.config import WatchdogConfig
from harness.diag.watchdog.monitor import Watchdog
from harness.diag.watchdog.status import source_line
from harness.distributed.rendezvous import join_world
from harness.distributed.world import PeerFailedError, World
from harness.io.files import JsonLines
from harness.io.run_folder import RunFolder
from harness.run.failure import is_broken_collective
from harness.verify.compare import MULTI_RANK, Layout, LayoutRun, VerifySpec

FORMAT_VERSION = 1
RESULTS = "results.jsonl"
_PATIENCE_SECONDS = 1800.0
_GLOBAL_RNG_HINT = "It also draws from the process's own random stream: use step.rng(index, purpose)."


def run_layout(spec: VerifySpec, layout: Layout, world: World, folder: Path) -> dict[str, Any]:
    """The result has a `kind` if something differs, or if this rank raised."""
    layout_run = None
    try:
        layout_run = LayoutRun(spec, layout, world, folder)
        result = layout_run.compare()
    except Exception as error:
        if isinstance(error, PeerFailedError) or is_broken_collective(error):
            raise
        result = _describe_error(error, layout, world.rank, layout_run.step if layout_run else 0)
    if "name" in result and layout_run and layout_run.used_global_rng:
        result["message"] += f" {_GLOBAL_RNG_HINT}"
    return {"layout": layout.name, **result}


def _describe_error(error: Exception, layout: Layout, rank: int, step: int) -> dict[str, Any]:
    frames = [f"{each.filename}:{each.lineno} in {each.name}" for each in traceback.extract_tb(error.__traceback__)]
    empty = ", which had no examples," if step and layout.shares_at(step)[rank] == 0 else ""
    consequence = " Its peers would wait for it in their next collective." if len(layout.shares) > 1 else ""
    message = f"Rank {rank}{empty} raised at {source_line(frames)}: {type(error).__name__}: {error}"
    return {"step": step, "kind": "rank", "rank": rank, "message": f"{message.rstrip('.')}.{consequence}"}


def run_worker(folder: Path) -> None:
    spec = VerifySpec.load(folder)
    Composer(config_dir=spec.config_dir).extend_import_path()
    train = spec.settings["train"]
    limits = WatchdogConfig(enabled=True, timeout=spec.timeout, patience=_PATIENCE_SECONDS)
    with (
        join_world(train["device"], train["timeout"]) as world,
        Watchdog(limits, world, RunFolder(folder), "verify") as watchdog,
        closing(JsonLines(folder / RESULTS, FORMAT_VERSION)) as results,
    ):
        for layout in MULTI_RANK:
            watchdog.step = 0
            result = run_layout(spec, layout, world, folder)
            if result.get("kind") == "rank":
                if world.announce_failure(json.dumps(result)):
                    results.write(result)
                os._exit(1)  # exiting makes the peers' pending collective fail
            if world.is_main:
                results.write(result)
            if "kind" in result:
                break
            gc.collect()

"""Runs the single-process layouts here and the others on local ranks, stopping at the first that differs."""

import dataclasses
import gc
import json
import os
import time
import traceback
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from harness.config.compose import Composer
from harness.diag.config import WatchdogConfig
from harness.diag.watchdog.monitor import Watchdog
from harness.diag.watchdog.status import source_line
from harness.distributed.rendezvous import device_type, join_world
from harness.distributed.world import World, is_broken_collective
from harness.io.files import JsonLines, read_json_file, read_jsonl
from harness.io.run_folder import RunFolder
from harness.verify.compare import ACCUMULATING, MULTI_RANK, RANKS, REFERENCE, Layout, LayoutRun, VerifySpec
from harness.verify.local_ranks import LocalRanks

_RANK_SLOWDOWN = 3.0  # how much slower than the reference a rank may be, since it has fewer threads


def verify(spec: VerifySpec, folder: Path) -> Iterator[dict[str, Any]]:
    """One result per layout, as each is known."""
    train = spec.settings["train"]
    kind = device_type(train["device"])
    if kind != "cpu" and torch.accelerator.device_count() < RANKS:
        kind = "cpu"
    train |= {"device": kind, "precision": "fp32", "compile": False, "fast_paths": False}
    spec.settings["diag"]["fault"]["kind"] = None
    world = World(device=torch.device(kind))

    reference = LayoutRun(spec, REFERENCE, world, folder)
    started = time.monotonic()
    reference.record()
    timeout = spec.timeout + _RANK_SLOWDOWN * (time.monotonic() - started)
    del reference
    gc.collect()
    yield (result := run_layout(spec, ACCUMULATING, world, folder))
    if "kind" not in result:
        gc.collect()
        dataclasses.replace(spec, timeout=timeout).save(folder)
        yield from _on_several_ranks(folder)


def _on_several_ranks(folder: Path) -> Iterator[dict[str, Any]]:
    output, results = folder / "output.log", list[dict[str, Any]]()
    variables = os.environ | {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // RANKS))}

    def new_results() -> list[dict[str, Any]]:
        rows = list(read_jsonl(folder / RESULTS))[len(results) :]
        results.extend(rows)
        return [{name: value for name, value in row.items() if name != "version"} for row in rows]

    with LocalRanks(RANKS, run_worker, folder, output=(output, output), variables=variables) as ranks:
        while not ranks.wait(seconds=0.2):
            yield from new_results()
    yield from new_results()
    if len(results) < len(MULTI_RANK) and not any("kind" in result for result in results):
        yield {"layout": MULTI_RANK[len(results)].name, **_describe_exit(folder, output.read_text(errors="replace"))}


def _describe_exit(folder: Path, output: str) -> dict[str, Any]:
    if (path := RunFolder(folder).diag.hang_report).exists():
        report = read_json_file(path)
        return {"kind": "hang", "ranks": report["culprits"], "message": report["verdict"]}
    if "op.preamble.length" in output or "op.nbytes" in output:  # gloo aborts the process
        cause = "The ranks entered collectives of different sizes: one left a collective out, or sized it by its rows."
        return {"kind": "collective", "message": cause}
    return {"kind": "crash", "message": f"The ranks ended without a result. Their last output:\n{output[-3000:]}"}


FORMAT_VERSION = 1
RESULTS = "results.jsonl"
_PATIENCE_SECONDS = 1800.0
_GLOBAL_RNG_HINT = "It also draws from the process's own random stream: use step.rng(index, purpose)."
_SERVER_HINT = "A server in half precision rounds by its batches: start it with --dtype float32, or use target=local."


def run_layout(spec: VerifySpec, layout: Layout, world: World, folder: Path) -> dict[str, Any]:
    """The result has a `kind` if something differs, or if this rank raised."""
    layout_run = None
    try:
        layout_run = LayoutRun(spec, layout, world, folder)
        result = layout_run.compare()
    except Exception as error:
        if is_broken_collective(error):
            raise
        result = _describe_error(error, layout, world.rank, layout_run.step if layout_run else 0)
    if "name" in result and layout_run and layout_run.used_global_rng:
        result["message"] += f" {_GLOBAL_RNG_HINT}"
    if "name" in result and spec.settings.get("target", {}).get("kind") == "vllm":
        result["message"] += f" {_SERVER_HINT}"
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
        Watchdog(limits, world, RunFolder(folder).diag, RunFolder(folder).logs) as watchdog,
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

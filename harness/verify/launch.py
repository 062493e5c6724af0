"""Runs the single-process layouts here and the others on local ranks, stopping at the first that differs."""

import dataclasses
import gc
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from harness.distributed.rendezvous import device_type
from harness.distributed.world import World
from harness.io.files import read_json_file, read_jsonl
from harness.io.run_folder import RunFolder
from harness.verify.compare import ACCUMULATING, MULTI_RANK, RANKS, REFERENCE, LayoutRun, VerifySpec
from harness.verify.local_ranks import LocalRanks
from harness.verify.worker import RESULTS, run_layout, run_worker

_RANK_SLOWDOWN = 3.0  # how much slower than the reference a rank may be, since it has fewer threads


def verify(spec: VerifySpec, folder: Path) -> Iterator[dict[str, Any]]:
    """One result per layout, as each is known."""
    train = spec.settings["train"]
    kind = device_type(train["device"])
    if kind != "cpu" and torch.accelerator.device_count() < RANKS:
        kind = "cpu"
    train |= {"device": kind, "precision": "fp32", "compile": False}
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

"""One part of the benchmark, in a process of its own. Usage: -m on_accelerator.parts PART LOSS DEVICE FOLDER"""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

import torch

from harness.config.compose import without_required_keys
from harness.data.loader import RankBatches
from harness.diag.throughput import bf16_peak_tflops
from harness.distributed.rendezvous import join_world
from harness.distributed.tensors import pin
from harness.distributed.world import World
from harness.engine.trainer import Trainer
from harness.estimate.step import estimate
from harness.estimate.workload import Workload
from harness.run.build import build_trainer
from harness.run.config import Config
from harness.run.footprint import memory_per_rank
from harness.run.provenance import hardware
from harness.run.spec import load_config

_QWEN3_8B = Path(__file__).parents[1] / "shapes" / "qwen3_8b" / "config.json"
_DEPTHS = (36, 16, 8, 4, 2)  # the deepest that fits is taken
_DRAFT = "loss.num_layers=5 loader.batch_size=2"
REAL = {
    "sft": "loss=sft loader.batch_size=4 data.max_length=4096 collator.max_tokens=8192",
    "dspark": f"loss=dspark {_DRAFT} data.max_length=4096 collator.max_tokens=8192 loss.num_anchors=512 "
    "loss.markov_rank=256",
    # The shape of SpecForge's published figure.
    "domino": f"loss=domino {_DRAFT} data.max_length=768 loss.num_anchors=256 loss.block_size=16 "
    "loss.gru_hidden_dim=1024 loss.emb_dim=256",
    "ibot": "experiment=dinov2_vitl14 loader.batch_size=32",
}
SMALL = {loss: f"loss={loss} model=tiny" + " data.max_length=128" * (loss != "ibot") for loss in REAL}
_WARM_UP_STEPS, _ROUNDS = 2, 4


def size(loss: str, world: World, folder: Path) -> dict[str, Any]:
    """Chooses the model, and estimates its step."""
    for overrides in _candidates(loss, world, folder):
        found = estimate(_config(overrides), ranks=1)
        if found.peak_bytes < 0.85 * memory_per_rank(world.device):
            return {"overrides": overrides, "peak_bytes": found.peak_bytes, **asdict(found)}
    raise SystemExit(f"Even the smallest step of {loss} needs {found.peak_bytes / 1e9:.0f} GB.")


def _candidates(loss: str, world: World, folder: Path) -> Iterator[list[str]]:
    on_cpu = world.device.type == "cpu"
    overrides = [*(SMALL if on_cpu else REAL)[loss].split(), f"train.device={world.device.type}", "optim.lr=0"]
    if on_cpu or loss == "ibot":
        yield overrides
        return
    for depth in _DEPTHS:
        (model := folder / f"{loss}-qwen3-8b-{depth}-layers").mkdir()
        (model / "config.json").write_text(json.dumps(json.loads(_QWEN3_8B.read_text()) | {"num_hidden_layers": depth}))
        yield [*overrides, f"model.name='{model}'"]


def step(loss: str, world: World, folder: Path) -> dict[str, Any]:
    """Steps with every fast path, and with each one off in turn. The learning rate is 0, so all have the same loss."""
    from tests.support.allocations import AllocatorEvents

    sized = json.loads((folder / f"size-{loss}.json").read_text())
    config, on_cpu = _config(sized["overrides"]), world.device.type == "cpu"
    work = Workload.of(config, world)
    share = RankBatches(0, [], pin([work.longest] * work.micro_batches, world.device))
    with AllocatorEvents() if on_cpu else nullcontext() as allocations:
        trainer = build_trainer(config, work.context)
        for _ in range(_WARM_UP_STEPS):
            (allocations.reset_peak if allocations else torch.accelerator.reset_peak_memory_stats)()
            _run(trainer, share)
    peak = allocations.peak if allocations else torch.accelerator.max_memory_allocated()
    peak_tflops = bf16_peak_tflops(hardware(world.device)["device_name"])

    paths, plain = trainer.loss.fast_paths(), dict[str, dict[str, Any]]()
    fast = [_run(trainer, share) for _ in range(_ROUNDS)]
    for path in paths:
        plain[path.name] = {"enabled": path.enabled}
        if path.enabled:
            plain[path.name] |= _against_plain(path, trainer, share)
    seconds, numbers = median(each["time/step"] for each in fast), fast[0]
    return {
        "seconds": seconds,
        "seconds_per_example": seconds / numbers["data/examples"],
        "tokens_per_second": numbers["data/tokens"] / seconds if "data/tokens" in numbers else None,
        "tflops": (tflops := numbers["data/flops"] / seconds / 1e12),
        "mfu": peak_tflops and tflops / peak_tflops,
        "peak_bytes": peak,
        "estimated_peak_bytes": sized["peak_bytes"],
        "fast_paths": plain,
    }


def _against_plain(path: Any, trainer: Trainer, share: RankBatches) -> dict[str, float]:
    difference, runs = path.difference(trainer.world.device, trainer.dtype), {False: [], True: []}
    for _ in range(_ROUNDS):
        for path.enabled in runs:
            runs[path.enabled].append(_run(trainer, share))
    plain, fast = runs.values()
    errors = {name: abs(fast[0][f"train/{name}"] / plain[0][f"train/{name}"] - 1) for name in ("loss", "grad_norm")}
    if not max(errors.values()) < 0.02:
        raise SystemExit(f"A step differs with and without {path.name}: {errors}")
    slow, quick = (median(each["time/step"] for each in side[1:]) for side in (plain, fast))
    return {
        "probe_difference": difference,
        **{f"{name}_difference": each for name, each in errors.items()},
        "speedup": slow / quick,
    }


def _run(trainer: Trainer, share: RankBatches) -> dict[str, float]:
    started = time.perf_counter()
    record = trainer.train_step(1, iter([share]))
    if trainer.world.device.type != "cpu":
        torch.accelerator.synchronize()  # the update comes after the step's own sync
    if record.alerts:
        raise SystemExit(record.alerts[0])
    return record.numbers | {"time/step": time.perf_counter() - started}


def _config(overrides: list[str]) -> Config:
    with without_required_keys():
        return load_config(overrides)


if __name__ == "__main__":
    part, name, device, scratch = sys.argv[1:]
    with join_world(device, timeout_seconds=60) as alone:
        result = {"size": size, "step": step}[part](name, alone, Path(scratch))
    Path(scratch, f"{part}-{name}.json").write_text(json.dumps(result))

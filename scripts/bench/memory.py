"""Memory per rank, resident or on the accelerator: over 5,000 steps, and under FSDP as the rank count grows."""

import argparse
import os
import tempfile
from pathlib import Path

import runs
from devices import ALLOCATOR_LOG, most_ranks, parse_with_device

from harness.io.run_folder import RunFolder

STEPS, SETTLED = 5000, 1000
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def on_device(device: str) -> list[str]:
    return [f"train.device={device}", *[ALLOCATOR_LOG] * (device != "cpu")]


def resident_mb(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def over_time(folder: Path, device: str) -> None:
    """With the default diagnostics, offline W&B, evaluations and checkpoints."""
    job = ["loss=sft", "model=tiny", "data.max_length=64", "data.overlong=truncate", "data.eval_max_examples=4"]
    job += ["loader.batch_size=2", f"train.steps={STEPS + 200}", "checkpoint.every=250", f"hydra.run.dir={folder}/long"]
    log, metrics = folder / "log", folder / "long" / "metrics.jsonl"
    with runs.training(most_ranks(device, 2), [*job, *on_device(device)], log) as ranks:
        for step in range(SETTLED, STEPS + 1, SETTLED):
            while not metrics.exists() or metrics.read_bytes().count(b"\n") < step + 100:  # between two saves
                if ranks.wait(seconds=0.2):
                    runs.finish(ranks, log)
            if device == "cpu":
                sizes = [f"{resident_mb(process.pid):.1f} MB" for process in ranks.processes]
            else:
                allocated = RunFolder(folder / "long").last_metrics()["memory/allocated_bytes"]
                sizes = [f"at most {allocated / 1e6:.1f} MB a rank"]
            print(f"Step {step + 100}: {', '.join(sizes)}", flush=True)
        runs.finish(ranks, log)


def by_rank_count(folder: Path, model: str, device: str) -> None:
    """From loading to the export, with two steps between."""
    job = ["loss=sft", f"model.name={model}", "train.steps=2", "loader.batch_size=4", "loader.micro_batch_size=1"]
    job += ["data.max_length=64", "data.overlong=truncate", "data.eval_fraction=0", "wandb.mode=disabled"]
    for parallel, ranks in (("ddp", 1), ("ddp", 2), ("fsdp", 2), ("fsdp", 4), ("fsdp", 8)):
        if most_ranks(device, ranks) < ranks:
            print(f"{parallel} on {ranks}: skipped, for lack of devices", flush=True)
            continue
        run = RunFolder(folder / f"{parallel}{ranks}")
        layout = [f"parallel={parallel}", f"hydra.run.dir={run.path}", *on_device(device)]
        peaks = runs.train_to_the_end(ranks, [*job, *layout], folder / "log")
        peak = max(peaks) if device == "cpu" else run.last_metrics()["memory/peak_bytes"]
        print(f"{parallel} on {ranks}: at most {peak / 1e9:.2f} GB a rank", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["steps", "ranks"])
    parser.add_argument("--model", help=f"for `ranks` (default: {MODEL})")
    options = parse_with_device(parser)
    if options.model and options.part == "steps":
        parser.error("--model has no effect on `steps`. Drop it.")
    with tempfile.TemporaryDirectory() as name:
        if options.part == "steps":
            over_time(Path(name), options.device)
        else:
            by_rank_count(Path(name), options.model or MODEL, options.device)


if __name__ == "__main__":
    main()

"""Resident memory per rank: over 5,000 steps, and under FSDP as the rank count grows."""

import argparse
import os
import tempfile
from pathlib import Path

import runs

STEPS, SETTLED = 5000, 1000


def resident_mb(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def over_time(folder: Path) -> None:
    """With the default diagnostics, offline W&B, evaluations and checkpoints."""
    job = ["loss=sft", "model=tiny", "data.max_length=64", "data.overlong=truncate", "data.eval_max_examples=4"]
    job += ["loader.batch_size=2", f"train.steps={STEPS + 200}", "checkpoint.every=250", f"hydra.run.dir={folder}/long"]
    log, metrics = folder / "log", folder / "long" / "metrics.jsonl"
    with runs.training(2, job, log) as ranks:
        for step in range(SETTLED, STEPS + 1, SETTLED):
            while not metrics.exists() or metrics.read_bytes().count(b"\n") < step + 100:  # between two saves
                if ranks.wait(seconds=0.2):
                    runs.finish(ranks, log)
            sizes = (f"{resident_mb(process.pid):.1f} MB" for process in ranks.processes)
            print(f"Step {step + 100}: {', '.join(sizes)}", flush=True)
        runs.finish(ranks, log)


def by_rank_count(folder: Path, model: str) -> None:
    """From loading to the export, with two steps between."""
    job = ["loss=sft", f"model.name={model}", "train.steps=2", "loader.batch_size=4", "loader.micro_batch_size=1"]
    job += ["data.max_length=64", "data.overlong=truncate", "data.eval_fraction=0", "wandb.mode=disabled"]
    for parallel, ranks in (("ddp", 1), ("ddp", 2), ("fsdp", 2), ("fsdp", 4), ("fsdp", 8)):
        layout = [f"parallel={parallel}", f"hydra.run.dir={folder}/{parallel}{ranks}"]
        peaks = runs.train_to_the_end(ranks, [*job, *layout], folder / "log")
        print(f"{parallel} on {ranks}: at most {max(peaks) / 1e9:.2f} GB a rank", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["steps", "ranks"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for `ranks`")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        over_time(Path(name)) if options.part == "steps" else by_rank_count(Path(name), options.model)


if __name__ == "__main__":
    main()

"""Our Sinkhorn against lightly's: seconds, and peak memory beyond the input.

    scripts/setup && .venv/bin/python scripts/bench/sinkhorn.py

lightly is installed on first use, apart from the project's environment. Memory is read from Linux's /proc.
"""

import argparse
import importlib.util
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from harness.losses.ibot.sinkhorn import sinkhorn

LIGHTLY = "lightly==1.6.0"
SHAPES = [(2048, 16384), (1024, 65536)]
TEMPERATURE, ITERATIONS = 0.04, 3


def lightly_sinkhorn() -> Callable[..., Tensor]:
    """Loaded by its file, since the package as a whole needs torchvision."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "lockstep" / "peers" / LIGHTLY.replace("==", "-")
    if not (path := folder / "lightly" / "loss" / "swav_loss.py").is_file():
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", folder, LIGHTLY], check=True)
    spec = importlib.util.spec_from_file_location("swav_loss", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.sinkhorn


def measure(work: Callable[..., object], *arguments: object) -> tuple[float, float]:
    """CPU seconds, and the most MiB that were resident beyond those at the start."""

    def resident(field: str) -> float:
        return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, started = resident("VmRSS"), time.process_time()
    work(*arguments)
    return time.process_time() - started, resident("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--repeats", type=int, default=7)
    repeats, theirs = parser.parse_args().repeats, lightly_sinkhorn()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    contenders = {
        "lightly": lambda logits: theirs(logits, iterations=ITERATIONS, epsilon=TEMPERATURE),
        "ours": lambda logits: sinkhorn(logits, TEMPERATURE, ITERATIONS),
        "ours, overwriting": lambda logits: sinkhorn(logits, TEMPERATURE, ITERATIONS, overwrite=True),
    }
    for rows, prototypes in SHAPES:
        features, directions = (torch.nn.functional.normalize(torch.randn(n, 64)) for n in (rows, prototypes))
        logits = features @ directions.T
        wanted = contenders["lightly"](logits.clone())
        for work in contenders.values():
            torch.testing.assert_close(work(logits.clone()), wanted, rtol=1e-3, atol=1e-7)
        rounds = [{name: measure(work, logits.clone()) for name, work in contenders.items()} for _ in range(repeats)]
        seconds = {name: statistics.median(each[name][0] for each in rounds) for name in contenders}
        print(f"{rows} x {prototypes}")
        for name, took in seconds.items():
            memory = max(each[name][1] for each in rounds)
            print(f"  {name:<18} {took:.3f} s  {seconds['lightly'] / took:.2f}x  {memory:.0f} MiB")


if __name__ == "__main__":
    main()

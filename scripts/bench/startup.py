"""Time from `torchrun` to the end of the first step of model=tiny on two ranks, against earlier commits.

python scripts/bench/startup.py COMMIT... [--rounds 8]

The sides alternate, after an untimed launch each that compiles its bytecode and fills its caches.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from commits import ROOT, checked_out
from versus.scoreboard import ratio

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
VARIABLES = {"OMP_NUM_THREADS": "1", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
VARIABLES |= {"PYTHONDONTWRITEBYTECODE": ""}  # an installed package has its bytecode


def first_step(code: Path) -> tuple[float, float]:
    """The seconds until `metrics.jsonl` has it, and its loss."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        job = ["model=tiny", "train.device=cpu", "train.stop_after=2", f"hydra.run.dir={folder}/run"]
        command, began = [*TORCHRUN, "--nproc-per-node=2", "harness/train.py", *job], time.perf_counter()
        with subprocess.Popen(command, cwd=code, env=os.environ | VARIABLES, stdout=log, stderr=log) as launch:
            while not (row := _first_row(Path(folder, "run", "metrics.jsonl"))):
                if launch.poll() is not None:
                    sys.exit(f"The run failed:\n{Path(log.name).read_text()}")
                time.sleep(0.02)
            return time.perf_counter() - began, row["train/loss"]


def _first_row(metrics: Path) -> dict[str, float] | None:
    lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    return next((row for row in map(json.loads, lines) if row["step"] == 1), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commits", nargs="+")
    parser.add_argument("--rounds", type=int, default=8)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        sides = {"this tree": ROOT} | {each: stack.enter_context(checked_out(each)) for each in arguments.commits}
        losses = {name: first_step(code)[1] for name, code in sides.items()}
        if max(losses.values()) - min(losses.values()) > 1e-4:
            sys.exit(f"The first steps' losses differ, so the times do not compare: {losses}")
        seconds: dict[str, list[float]] = {name: [] for name in sides}
        for number in range(arguments.rounds):
            for name in list(sides)[:: -1 if number % 2 else 1]:
                seconds[name].append(first_step(sides[name])[0])
    for name, times in seconds.items():
        share, error = ratio(seconds["this tree"], times)
        print(f"{name:<12}{statistics.mean(times):6.2f} s    this tree takes {share:.2f} ± {error:.2f} of that")


if __name__ == "__main__":
    main()

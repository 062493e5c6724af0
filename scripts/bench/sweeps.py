"""Sweeps: the checks before the start, jobs side by side against jobs in turn, and a search against a grid.

python scripts/bench/sweeps.py start
python scripts/bench/sweeps.py side-by-side --data gsm8k_messages.jsonl
python scripts/bench/sweeps.py search --data gsm8k_messages.jsonl
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.config.compose import as_override
from harness.diag.wall_time import read_wall_time
from harness.io.run_folder import RunFolder

_VARIABLES = {"OMP_NUM_THREADS": "1", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
_TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
_SFT = ["loss=sft", "model=tiny"]
_APART = "sweep.ranks_per_job=1"

_STEPS = 60
_PROBLEM = [
    *(f"train.steps={_STEPS}", "eval.every=10", "loader.batch_size=4", "data.max_length=512"),
    *("data.eval_max_examples=16", "loss.samples=0", "diag=minimal", "wandb.mode=disabled"),
    *("checkpoint.keep_finished=false", _APART),
]
_GRID = ["optim.lr=1e-4,3e-4,1e-3,3e-3,1e-2,3e-2,1e-1", "optim.warmup=0,0.2,0.4", "optim.weight_decay=0,0.3"]
_RANGES = [
    "optim.lr=tag(log,interval(1e-4,1e-1))",
    "optim.warmup=interval(0,0.4)",
    "optim.weight_decay=interval(0,0.3)",
]
_MORE_TRIALS = 8  # by which a search grows until it has matched the grid
_NEAR = 0.003  # relative; about the spread of the grid's best loss between seeds

_CHECK = """
import sys, time
started = time.perf_counter()
from hydra._internal.utils import get_args_parser
from harness.run.launch import load_launch
jobs = load_launch(get_args_parser().parse_args(sys.argv[1:])).jobs
print(len(jobs), time.perf_counter() - started)
"""


def command(overrides: Sequence[str], folder: Path) -> list[str]:
    folder_key = as_override("hydra.sweep.dir", str(folder))
    return [sys.executable, *_TORCHRUN, "-m", "harness.train", "-m", *_SFT, *overrides, folder_key]


def sweep(overrides: Sequence[str], folder: Path) -> tuple[float, list[dict[str, Any]]]:
    """The seconds from the command to its exit, and the jobs."""
    started = time.perf_counter()
    done = subprocess.run(command(overrides, folder), env=os.environ | _VARIABLES, capture_output=True, check=False)
    if done.returncode:
        sys.exit(f"A sweep failed:\n{(done.stdout + done.stderr).decode()[-3000:]}")
    return time.perf_counter() - started, json.loads((folder / "sweep.json").read_text())["jobs"]


def seconds_to_the_first_job(overrides: Sequence[str], folder: Path) -> float:
    started, pipes = time.perf_counter(), {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command(overrides, folder), env=os.environ | _VARIABLES, text=True, **pipes) as launch:
        next(line for line in launch.stdout if line.startswith("Job 0"))
        seconds = time.perf_counter() - started
        launch.terminate()
    return seconds


def start(options: argparse.Namespace, work: Path) -> None:
    grids = {
        "1 job": ["seed=range(1)"],
        "200 jobs of two keys": ["seed=range(20)", "optim.lr=range(0.001,0.0105,0.001)"],
        "200 jobs with 8 choices of groups": ["seed=range(25)", "loss=sft,dpo,dspark,ibot", "parallel=ddp,fsdp"],
    }
    checks, launches = ({name: list[float]() for name in grids} for _ in range(2))
    for turn in range(options.rounds):
        for place, (name, grid) in enumerate(grids.items()):
            count, seconds = subprocess.check_output([sys.executable, "-c", _CHECK, "-m", *_SFT, *grid]).split()
            assert name.startswith(f"{int(count)} "), (name, count)
            checks[name].append(float(seconds))
            launches[name].append(seconds_to_the_first_job(grid, work / f"{turn}-{place}"))
    for name in grids:
        check, launch = statistics.median(checks[name]), statistics.median(launches[name])
        print(f"{name}: checked in {check:.2f} s with the imports; job 0 starts {launch:.1f} s after torchrun")


def side_by_side(options: argparse.Namespace, work: Path) -> None:
    jobs = [options.data, f"train.steps={options.steps}", f"seed=range({options.jobs})", "optim.lr=3e-3"]
    arms, seconds, values = {"in turn": [], "side by side": [_APART]}, {"in turn": [], "side by side": []}, {}
    for turn in range(options.rounds):
        for name in sorted(arms, reverse=bool(turn % 2)):
            took, found = sweep([*jobs, *arms[name]], work / f"{name}-{turn}")
            seconds[name].append(took)
            values[name] = [job["value"] for job in found]
            print(f"{name}: {took:.1f} s", flush=True)
        gap = max(abs(one / other - 1) for one, other in zip(*values.values(), strict=True))
        if gap > 1e-3:
            sys.exit(f"The held-out losses differ by {gap:.1e}.")
    ratios = [one / other for one, other in zip(*seconds.values(), strict=True)]
    each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
    print(f"Side by side ends {statistics.fmean(ratios):.2f}x sooner ({each}). The losses agree within {gap:.1e}.")


def search(options: argparse.Namespace, work: Path) -> None:
    shares = []
    for seed in range(options.seeds):
        problem = [options.data, *_PROBLEM, f"seed={seed}"]
        _, grid = sweep([*problem, *_GRID], work / f"grid{seed}")
        best, (grid_steps, grid_seconds) = min(job["value"] for job in grid), cost(work / f"grid{seed}", grid)
        folder, trials, match, steps = work / f"search{seed}", 0, None, 0
        while match is None and steps < grid_steps:
            trials += _MORE_TRIALS
            _, jobs = sweep([*problem, "search=optuna", f"search.trials={trials}", *_RANGES], folder)
            match = trials_to_reach(best, jobs)
            counted = match or jobs
            steps, seconds = cost(folder, counted)
        near = trials_to_reach(best * (1 + _NEAR), jobs)
        reached = min(job["value"] for job in counted if job["value"] is not None)
        pruned = sum(job["status"] == "pruned" for job in counted)
        shares.append((steps / grid_steps, seconds / grid_seconds))
        print(
            f"Seed {seed}: the best of {len(grid)} grid jobs is {best:.4f}. The search "
            f"{'reached' if match else 'ended at'} {reached:.4f} in {len(counted)} trials ({pruned} pruned), "
            f"with {shares[-1][0]:.0%} of the grid's steps and {shares[-1][1]:.0%} of its jobs' seconds. "
            f"Steps to come within {_NEAR:.1%}: {f'{cost(folder, near)[0] / grid_steps:.0%}' if near else 'never'}.",
            flush=True,
        )
    for name, own in zip(("steps", "seconds"), zip(*shares, strict=True), strict=True):
        print(f"Share of the grid's {name}: median {statistics.median(own):.0%}.")


def trials_to_reach(loss: float, jobs: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
    first = next((job["job"] for job in jobs if job["value"] is not None and job["value"] <= loss), None)
    return None if first is None else jobs[: first + 1]


def cost(folder: Path, jobs: Sequence[dict[str, Any]]) -> tuple[int, float]:
    """The steps that they trained, and their seconds with start-up, evaluation and saving."""
    runs = [RunFolder(folder / job["folder"]) for job in jobs]
    return sum(run.last_metrics()["step"] for run in runs), sum(sum(read_wall_time(run).values()) for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    benchmarks = {"start": start, "side-by-side": side_by_side, "search": search}
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--data", type=Path, help="chats (default: the built-in ones)")
    parser.add_argument("--rounds", type=int, default=3, help="of start and side-by-side")
    parser.add_argument("--jobs", type=int, default=24, help="of side-by-side")
    parser.add_argument("--steps", type=int, default=10, help="of each of those jobs")
    parser.add_argument("--seeds", type=int, default=5, help="of search")
    parser.add_argument("--output", type=Path, help="keep the sweeps there")
    options = parser.parse_args()
    options.data = as_override("data.path", str(options.data.absolute())) if options.data else "data.path=null"
    with tempfile.TemporaryDirectory() as work:
        benchmarks[options.benchmark](options, options.output or Path(work))


if __name__ == "__main__":
    main()

"""What `diag.straggler.action=rebalance` wins back: on two real ranks, and on many simulated ones.

python scripts/bench/rebalance.py [--windows N] [--only real|simulated] [--device KIND] [OVERRIDES]

Two trainers start from the same weights, one with `action=alert` and one with `action=rebalance`, and their losses
must agree. They take turns, a window each, so that the machine's drift cancels. After the first windows, in which the
shares settle, each is timed by the wall clock, with its report.
"""

import argparse
import math
import os
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
from devices import parse_with_device
from simulated_ranks import SimulatedJob
from two_ranks import TrainingBench, two_ranks

from harness import trace
from harness.diag.action_log import read_actions
from harness.distributed.world import World
from harness.io.run_folder import RunFolder

INTERVAL, SETTLING = 15, 5
SLOW = ["diag.fault.kind=slow", "diag.fault.rank=1", "diag.fault.size=2"]
CASES = {
    "DDP, half speed": ["loader.batch_size=96", *SLOW],
    "DDP, half speed, short steps": SLOW,
    "DDP, late data": ["diag.fault.kind=data", "diag.fault.rank=1", "diag.fault.size=0.3"],
    "FSDP, half speed, one micro-batch": ["parallel=fsdp", "collator.max_tokens=65536", *SLOW],
    "FSDP, half speed, three or four": ["parallel=fsdp", "loader.batch_size=96", *SLOW],
    "FSDP, half speed, one that becomes two": ["parallel=fsdp", *SLOW],
    "FSDP, half speed, an example each": ["parallel=fsdp", "loader.micro_batch_size=1", "loader.batch_size=6", *SLOW],
}


class Arm:
    """A trainer whose diagnostics and drill see only its own steps."""

    def __init__(self, world: World, overrides: list[str], stack: ExitStack) -> None:
        self._bench = TrainingBench(world, [*overrides, f"diag.straggler.interval={INTERVAL}"])
        self._listeners: list[trace.Listener] = []
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(patch.object(trace, "_listeners", self._listeners))
        self._observers = stack.enter_context(self._bench.watching(self._folder))
        self.seconds: list[float] = []  # per step, of each window
        self.losses: list[float] = []

    def train_a_window(self) -> None:
        with patch.object(trace, "_listeners", self._listeners):
            began = time.perf_counter()
            self.losses += [record.numbers["train/loss"] for record in self._bench.train(INTERVAL, self._observers)]
            self.seconds.append((time.perf_counter() - began) / INTERVAL)

    def parts(self) -> str:
        deals = read_actions(RunFolder(self._folder).diag)
        return ", ".join(f"{line['shares'][1] / line['shares'][0]:.0%}" for line in deals)


def on_real_ranks(world: World, windows: int, overrides: list[str], cases: list[str]) -> None:
    say = print if world.is_main else lambda *_, **__: None
    say("| Case | Step, alert | Step, rebalance | Gain ± standard error | Rank 1's share | Losses differ by |")
    say("|---" * 6 + "|")
    for name in cases:
        with ExitStack() as stack:
            job = ["loader.batch_size=32", *CASES[name], *overrides]
            arms = [Arm(world, [*job, f"diag.straggler.action={action}"], stack) for action in ("alert", "rebalance")]
            for number in range(SETTLING + windows):
                for arm in arms[:: -1 if number % 2 else 1]:
                    arm.train_a_window()
            parts = arms[1].parts()
        gap = max(abs(old / new - 1) for old, new in zip(arms[0].losses, arms[1].losses, strict=True))
        assert gap < 1e-3, f"{name}: the losses differ by {gap:.1e}"
        before, after = (np.array(arm.seconds[SETTLING:]) for arm in arms)
        error = statistics.stdev(before / after) / math.sqrt(windows)
        steps, gain = f"{1000 * before.mean():.0f} ms | {1000 * after.mean():.0f} ms", before.mean() / after.mean()
        say(f"| {name} | {steps} | {gain:.2f}x ± {error:.2f} | {parts} | {gap:.0e} |", flush=True)


def on_simulated_ranks(sizes: list[int]) -> None:
    print("| Ranks | Fault | Healthy, slowed, rebalanced step | Won back | Changes of shares | Equal again after |")
    print("|---" * 6 + "|")
    for ranks in sizes:
        host = range(8, 16)
        faults = {
            "one rank at half speed": {"slow": {5: 2.0}},
            "one rank 1.3 times as long": {"slow": {5: 1.3}},
            "a host of 8, 1.5 to 2.2 times as long": {"slow": {rank: 0.7 + rank / 10 for rank in host}},
            "a host of 8 loads in 2 steps": {"loading": dict.fromkeys(host, 2.0)},
        }
        healthy_job = SimulatedJob(ranks)
        healthy = np.mean([healthy_job.window() for _ in range(10)][6:])
        assert not healthy_job.deals, "a healthy job was rebalanced"
        for name, fault in faults.items():
            jobs = [SimulatedJob(ranks, rebalances=rebalances) for rebalances in (False, True)]
            slowed, rebalanced = (np.mean([job.window(**fault) for _ in range(10)][6:]) for job in jobs)
            job, moves = jobs[1], len(jobs[1].deals)
            back = next((count for count in range(1, 6) if job.window() and len(set(job.deals[-1])) == 1), math.nan)
            times, won = f"{healthy:.3f}, {slowed:.3f}, {rebalanced:.3f} s", (slowed - rebalanced) / (slowed - healthy)
            print(f"| {ranks:,} | {name} | {times} | {won:.1%} | {moves} | {back} windows |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--windows", type=int, default=6, help="that are timed")
    parser.add_argument("--only", choices=("real", "simulated"))
    parser.add_argument("--case", action="append", choices=CASES, help="of the real ranks; default: all")
    parser.add_argument("--ranks", type=int, action="append", help="to simulate; default: 64 and 1024")
    parser.add_argument("overrides", nargs="*")
    options = parse_with_device(parser, least=2)
    if options.only != "real" and "RANK" not in os.environ:
        on_simulated_ranks(options.ranks or [64, 1024])
    if options.only != "simulated":
        with two_ranks(options.device) as world:
            on_real_ranks(world, options.windows, options.overrides, options.case or list(CASES))


if __name__ == "__main__":
    main()

"""What `diag.straggler.action=rebalance` wins back: on two real ranks, and on many simulated ones.

python scripts/bench/rebalance.py [--rounds N] [--only real|simulated] [--device KIND] [OVERRIDES]

A round trains the same steps from the same weights with `action=alert` and with `action=rebalance`, in alternating
order, and checks that the losses agree. It times the last two of six windows, by the wall clock.
"""

import argparse
import math
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from devices import parse_with_device
from simulated_ranks import SimulatedJob
from two_ranks import TrainingBench, two_ranks

from harness.diag.action_log import read_actions
from harness.distributed.world import World
from harness.io.run_folder import RunFolder

INTERVAL, WINDOWS, TIMED = 15, 6, 2
SLOW = ["diag.fault.kind=slow", "diag.fault.rank=1", "diag.fault.size=2"]
CASES = {
    "DDP, half speed": SLOW,
    "DDP, late data": ["diag.fault.kind=data", "diag.fault.rank=1", "diag.fault.size=0.3"],
    "FSDP, half speed, one micro-batch": ["parallel=fsdp", "collator.max_tokens=65536", *SLOW],
    "FSDP, half speed, three or four": ["parallel=fsdp", "loader.batch_size=96", *SLOW],
    "FSDP, half speed, one that becomes two": ["parallel=fsdp", *SLOW],
    "FSDP, half speed, an example each": ["parallel=fsdp", "loader.micro_batch_size=1", "loader.batch_size=6", *SLOW],
}


def train(world: World, overrides: list[str], action: str) -> tuple[float, list[float], int]:
    """Returns the seconds per timed step, every step's loss, and how often the shares changed."""
    bench = TrainingBench(world, [*overrides, f"diag.straggler.action={action}", f"diag.straggler.interval={INTERVAL}"])
    with tempfile.TemporaryDirectory() as folder, bench.watching(Path(folder)) as observers:
        records = bench.train((WINDOWS - TIMED) * INTERVAL, observers)
        began = time.perf_counter()
        records += bench.train(TIMED * INTERVAL, observers)
        seconds, moves = time.perf_counter() - began, len(list(read_actions(RunFolder(Path(folder)).diag)))
    return seconds / (TIMED * INTERVAL), [record.numbers["train/loss"] for record in records], moves


def on_real_ranks(world: World, rounds: int, overrides: list[str], cases: list[str]) -> None:
    say = print if world.is_main else lambda *_, **__: None
    say(
        "| Case | Step, alert | Step, rebalance | Gain (range) | Changes of shares | Losses differ by |\n"
        + "|---" * 6
        + "|"
    )
    for name in cases:
        results: dict[str, list[tuple[float, list[float], int]]] = {"alert": [], "rebalance": []}
        for number in range(rounds):
            for action in list(results)[:: -1 if number % 2 else 1]:
                results[action].append(train(world, ["loader.batch_size=32", *CASES[name], *overrides], action))
        pairs = list(zip(*results.values(), strict=True))
        gap = max(abs(old / new - 1) for first, second in pairs for old, new in zip(first[1], second[1], strict=True))
        assert gap < 1e-3, f"{name}: the losses differ by {gap:.1e}"
        gains = [first[0] / second[0] for first, second in pairs]
        steps = " | ".join(f"{1000 * statistics.median(each[0] for each in arm):.0f} ms" for arm in results.values())
        moves = ", ".join(str(each[2]) for each in results["rebalance"])
        spread = f"{statistics.median(gains):.3f}x ({min(gains):.3f} to {max(gains):.3f})"
        say(f"| {name} | {steps} | {spread} | {moves} | {gap:.0e} |", flush=True)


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
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=("real", "simulated"))
    parser.add_argument("--case", action="append", choices=CASES, help="of the real ranks; default: all")
    parser.add_argument("--ranks", type=int, action="append", help="to simulate; default: 64 and 1024")
    parser.add_argument("overrides", nargs="*")
    options = parse_with_device(parser, least=2)
    if options.only != "real" and "RANK" not in os.environ:
        on_simulated_ranks(options.ranks or [64, 1024])
    if options.only != "simulated":
        with two_ranks(options.device) as world:
            on_real_ranks(world, options.rounds, options.overrides, options.case or list(CASES))


if __name__ == "__main__":
    main()

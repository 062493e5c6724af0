"""How long planning delays the first step, and how evenly steps are dealt.

python scripts/bench/loader.py DATA    (for the documented figures, GSM8K's train.jsonl)
"""

import argparse
import dataclasses
import sys
import time

import numpy as np

from harness.data.deal import deal
from harness.data.plan import Plan
from harness.models.source import ModelSource
from harness.run.spec import load_config

EXAMPLES, RANKS = 10_000_000, 1024


def seconds_to_first_step(*overrides: str) -> float:
    """What a rank does before its first batch: count an epoch's steps, shuffle, cut and deal."""
    config = load_config(overrides).loader
    lengths = np.random.default_rng(0).integers(20, 1024, EXAMPLES)
    began = time.perf_counter()
    plan = Plan(lengths, config, seed=0)
    deal(next(plan.steps(plan.steps_in(1))).positions, lengths, RANKS)
    return time.perf_counter() - began


def imbalance(path: str, ranks: int = 8, batch_size: int = 64) -> tuple[list[float], list[float]]:
    """Per step of one epoch, the busiest rank's tokens over the mean: dealt by us, and by taking turns."""
    config = load_config(["loss=sft", f"loader.batch_size={batch_size}", "data.eval_fraction=0"])
    lengths = config.loss.load_data(
        dataclasses.replace(config.data, path=path), ModelSource(config.model)
    ).train.lengths
    ours, by_turns = [], []
    for step in Plan(lengths, config.loader, seed=0).epoch(0):
        mean = lengths[step.positions].sum() / ranks
        ours.append(max(lengths[share].sum() for share in deal(step.positions, lengths, ranks)) / mean)
        by_turns.append(max(lengths[step.positions[rank::ranks]].sum() for rank in range(ranks)) / mean)
    return ours, by_turns


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    ours, by_turns = imbalance(parser.parse_args().data)
    print(f"busiest rank over the mean, on average over {len(ours)} steps: {np.mean(ours):.3f}")
    print(f"the same when ranks take turns: {np.mean(by_turns):.3f} on average, {max(by_turns):.3f} at worst")
    checks = [
        ("busiest rank over the mean, in the worst step", max(ours), 1.05),
        ("seconds to the first step of 8,192 examples", seconds_to_first_step("loader.batch_size=8192"), 10),
        ("seconds to the first step of 4M tokens", seconds_to_first_step("loader=tokens", "loader.tokens=4194304"), 10),
    ]
    for name, value, limit in checks:
        print(f"{'ok' if value <= limit else 'MISSED':<7}{name}: {value:.3f} (limit {limit})")
    return int(any(value > limit for _, value, limit in checks))


if __name__ == "__main__":
    sys.exit(main())

"""`harness compare` on repeats of one two-rank run, which must show no change, and on a slowed one, which must.

python scripts/bench/compare_repeats.py [--repeats N] [--steps N] [--device KIND] [OVERRIDES]

The repeats share one launch, so they lack whatever differs between processes.
"""

import argparse
import itertools
import tempfile
from collections import Counter
from pathlib import Path

from devices import parse_with_device
from two_ranks import TrainingBench, two_ranks

from harness.diag.phases.arms import TimedRun
from harness.diag.phases.compare import compare
from harness.diag.phases.summary import Options
from harness.distributed.world import World

SLOWDOWN = 0.25


def record(world: World, folder: Path, steps: int, overrides: list[str]) -> TimedRun:
    bench = TrainingBench(world, overrides)
    with bench.watching(folder) as observers:
        bench.train(steps, observers)
    world.barrier("a repeat")
    return TimedRun.load(folder, Options())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=6)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("overrides", nargs="*")
    options = parse_with_device(parser, least=2)
    with two_ranks(options.device) as world, tempfile.TemporaryDirectory() as own:
        root = Path(world.gather(own)[0])
        runs = [record(world, root / str(each), options.steps, options.overrides) for each in range(options.repeats)]
        medians = [run.summary.facts["per_rank"]["0"]["total_ms"]["median"] for run in runs]
        drill = ["diag.fault.kind=device", f"diag.fault.size={SLOWDOWN * medians[-1] / 1000:.6f}"]
        slowed = record(world, root / "slowed", options.steps, [*options.overrides, *drill])
        world.barrier("reading the logs")
        if not world.is_main:
            return
        places = range(len(runs))
        halves = [half for half in itertools.combinations(places, len(runs) // 2) if 0 in half]
        cases = {
            "Each repeat against each other": [([a], [b]) for a, b in itertools.combinations(runs, 2)],
            "Half against half": [
                ([runs[n] for n in half], [runs[n] for n in places if n not in half]) for half in halves
            ],
            f"Each against a run slowed by {SLOWDOWN:.0%}": [([run], [slowed]) for run in runs],
        }
        print(f"Median steps of the repeats: {', '.join(f'{median:.2f}' for median in medians)} ms.")
        for title, pairs in cases.items():
            print(f"{title}: {dict(Counter(compare(a, b)['verdict'] for a, b in pairs))}")


if __name__ == "__main__":
    main()

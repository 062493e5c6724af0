"""What `diag=basic` adds to a step of about 100 ms, on two real ranks.

python scripts/bench/diag_overhead.py [--pairs N] [--device KIND] [OVERRIDES]

Each batch is trained on twice, with diagnostics and without, in alternating order, so that drift cancels.
The watchdog's thread runs through both, so its processor time is added.
"""

import argparse
import statistics
import tempfile
import threading
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from devices import parse_with_device, synchronize
from two_ranks import TrainingBench, two_ranks

from harness import trace
from harness.data.loader import RankBatches
from harness.diag.watchdog.monitor import Watchdog
from harness.distributed.world import World
from harness.engine.observer import Observer, StepRecord
from harness.io.run_folder import RunFolder

STEP_SECONDS = 0.1


def sized_bench(world: World, overrides: list[str]) -> TrainingBench:
    examples = 32
    for _ in range(2):
        records = TrainingBench(world, [*overrides, f"loader.batch_size={examples}"]).train(8)
        seconds = world.gather(statistics.median(record.numbers["time/step"] for record in records))[0]
        examples = max(2, round(examples * STEP_SECONDS / seconds))
    return TrainingBench(world, [*overrides, f"loader.batch_size={examples}"])


def timed_step(bench: TrainingBench, number: int, share: RankBatches, observers: list[Observer]) -> float:
    with patch.object(trace, "_listeners", trace._listeners if observers else []):
        synchronize(bench.world.device)
        began = time.perf_counter()
        record = bench.trainer.train_step(number, iter([share]))
        with trace.scope("observe"):
            for observer in observers:
                observer.on_step(record)
        synchronize(bench.world.device)
        return time.perf_counter() - began


def empty_step_seconds(record: StepRecord, observers: list[Observer], steps: int = 1000) -> float:
    """A step's scopes and observers around no work at all: less realistic, but far less noisy."""
    began = time.perf_counter()
    for number in range(record.step + 1, record.step + steps + 1):
        with trace.scope("step"):
            for phase in ("data", "prepare", "forward", "backward", "optimizer"):
                with trace.scope(phase), trace.scope("wait"):
                    pass
        copy = replace(record, step=number, numbers=dict(record.numbers))
        for observer in observers:
            observer.on_step(copy)
    return (time.perf_counter() - began) / steps


def thread_seconds(threads: set[threading.Thread]) -> float:
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident or 0)) for thread in threads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=200, help="of steps; every 50th holds a straggler report")
    parser.add_argument("overrides", nargs="*")
    options = parse_with_device(parser, least=2)
    with two_ranks(options.device) as world, tempfile.TemporaryDirectory() as folder:
        bench = sized_bench(world, options.overrides)
        last = bench.train(5)[-1]
        feed, done, older = bench.trainer.training, bench.trainer.done, set(threading.enumerate())
        with closing(feed.loader.iterate(feed.plan.steps(done + options.pairs, after=done))) as stream:
            shares = list(stream)
        bare, added = [], []
        with (
            Watchdog(bench.config().diag.watchdog, world, RunFolder(Path(folder)).diag, Path(folder)),
            bench.watching(Path(folder)) as observers,
        ):
            threads = {thread for thread in set(threading.enumerate()) - older if "loader" not in thread.name}
            background = -thread_seconds(threads)
            for number, share in enumerate(shares, start=done + 1):
                order = (True, False) if number % 2 else (False, True)
                took = {watched: timed_step(bench, number, share, observers if watched else []) for watched in order}
                bare.append(took[False])
                added.append(took[True] - took[False])
            background = (background + thread_seconds(threads)) / (2 * options.pairs)
            empty = empty_step_seconds(replace(last, step=bench.trainer.done), observers)
        if world.is_main:
            step, cost = statistics.mean(bare), statistics.mean(added) + background
            margin = 1.96 * statistics.stdev(added) / len(added) ** 0.5
            print(
                f"A bare step takes {1000 * step:.1f} ms. diag=basic adds {1000 * cost:.3f} ms on average, which is "
                f"{cost / step:.2%} (95% interval ±{margin / step:.2%}), over {len(added)} pairs.\n"
                f"The median pair differs by {1000 * statistics.median(added):.3f} ms, and the watchdog's thread "
                f"takes {1000 * background:.3f} ms a step. Around no work, the diagnostics take {1000 * empty:.3f} ms."
            )


if __name__ == "__main__":
    main()

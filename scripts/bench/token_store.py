"""Time and memory to tokenise many short chats, and the cost of a second start. Linux only.

python scripts/bench/token_store.py [--records 1000000] [--workers N]

Memory is the peak of the summed resident sizes of the builder and its workers, less what the builder held
once its imports and tokeniser were loaded. The workers' own imports therefore count against the limit.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from harness.config.check import check
from harness.config.compose import Composer
from harness.data.config import TextConfig
from harness.data.text.load import load_text_data

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_records(path: Path, count: int) -> Path:
    draw = random.Random(count).randrange
    with path.open("w") as file:
        for _ in range(count):
            a, b = draw(10_000), draw(10_000)
            print(json.dumps({"question": f"What is {a} plus {b}?", "answer": f"It is {a + b}."}), file=file)
    return path


def resident_megabytes() -> float:
    pids = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
    pages = 0
    for pid in pids:
        try:
            pages += int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        except (FileNotFoundError, ProcessLookupError):
            continue  # the worker has just finished
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def start(path: Path, workers: int | None) -> tuple[float, float]:
    """Seconds and extra megabytes to load a file."""
    from transformers import AutoTokenizer  # here, because workers import this script again

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    settings = {"path": str(path), "cache_dir": str(path.parent / "cache"), "workers": workers}
    defaults = Composer().compose(["loss=sft"])["data"]
    config = check(TextConfig, defaults | settings)
    samples, done = [resident_megabytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            samples.append(resident_megabytes())

    threading.Thread(target=watch, daemon=True).start()
    began = time.perf_counter()
    load_text_data(config, tokenizer, pairs=False)
    seconds = time.perf_counter() - began
    done.set()
    return seconds, max(samples) - samples[0]


def start_afresh(path: Path, workers: int | None) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(start, path, workers).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--workers", type=int, default=2, help="the same at every size, so that times compare")
    arguments = parser.parse_args()

    first, second, memory = [], [], []
    print(f"{'records':>10} {'first start':>12} {'second start':>13} {'extra memory':>13}")
    with tempfile.TemporaryDirectory() as folder:
        for count in (10, arguments.records // 4, arguments.records):
            path = write_records(Path(folder) / f"{count}.jsonl", count)
            seconds, megabytes = start_afresh(path, arguments.workers)
            first.append(seconds)
            memory.append(megabytes)
            second.append(start_afresh(path, arguments.workers)[0])
            print(f"{count:>10,} {first[-1]:>10.2f} s {second[-1]:>11.2f} s {megabytes:>10.0f} MB")

    checks = [
        ("extra memory, MB", max(memory), 1000),
        ("time for four times the records, as a multiple", first[2] / first[1], 5),
        ("second start beyond a tiny file's, s", second[2] - second[0], 2),
    ]
    for name, value, limit in checks:
        print(f"{'ok' if value < limit else 'MISSED':<7}{name}: {value:.2f} (limit {limit})")
    return int(any(value >= limit for _, value, limit in checks))


if __name__ == "__main__":
    sys.exit(main())

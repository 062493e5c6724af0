"""Time and memory to fill the token cache, against an earlier commit.

python scripts/bench/tokenising.py COMMIT FILE... [--rounds 30]

Each side runs `harness data` in a process of its own with one thread, after a first call that loads its imports. The
sides alternate, and must store the same tokens and targets. A reply of 15 million characters is added.
"""

import argparse
import contextlib
import hashlib
import io
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO, cast

from commits import ROOT, checked_out

HUGE_CHARS = 15_000_000


def measure(override: str) -> dict[str, Any]:
    from harness.cli.main import main

    with tempfile.TemporaryDirectory() as cache:
        began = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            main(["data", "--json", "loss=sft", "data.workers=1", f"data.cache_dir={cache}", override])
        seconds = time.perf_counter() - began
        store = Path(json.loads(printed.getvalue())["cache"])
        digest = hashlib.sha256((store / "ids.bin").read_bytes() + (store / "targets.bin").read_bytes()).hexdigest()
    return {"seconds": seconds, "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3, "digest": digest}


@contextlib.contextmanager
def side(code: Path) -> Iterator[Callable[[str], dict[str, Any]]]:
    """`measure`, in a process that imports Lockstep from `code`."""
    variables = os.environ | {"PYTHONPATH": str(code), "TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
    command, pipe = [sys.executable, __file__, "--measure"], subprocess.PIPE
    with subprocess.Popen(command, env=variables, stdin=pipe, stdout=pipe, text=True) as process:

        def call(override: str) -> dict[str, Any]:
            print(override, file=process.stdin, flush=True)
            return json.loads(cast(TextIO, process.stdout).readline())

        call("data.builtin=instructions")
        yield call


def compare(old: Path, file: Path, rounds: int) -> None:
    from versus.scoreboard import ratio

    before, now = list[dict[str, Any]](), list[dict[str, Any]]()
    with side(old) as call_old, side(ROOT) as call_new:
        turns = [(before, call_old), (now, call_new)]
        for _ in range(rounds):
            for results, call in turns:
                results.append(call(f"data.path={file}"))
            turns.reverse()
    if len({result["digest"] for result in before + now}) > 1:
        sys.exit(f"{file} is now read differently, so the times do not compare.")
    seconds = [[result["seconds"] for result in results] for results in (before, now)]
    times = " -> ".join(f"{statistics.mean(each):.2f} s" for each in seconds)
    memory = " -> ".join(f"{results[0]['megabytes']:,.0f} MB" for results in (before, now))
    speed, error = ratio(*seconds)
    print(f"{file.name:<30}{times:<22}speed {speed:.2f} ± {error:.2f}    peak {memory}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commit")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    with checked_out(arguments.commit) as old:
        huge = old / "huge.jsonl"
        huge.write_text(json.dumps({"prompt": "Go on.", "completion": "The tide rises." * (HUGE_CHARS // 15)}))
        for file in (*arguments.files, huge):
            compare(old, file, 2 if file == huge else arguments.rounds)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        for line in sys.stdin:
            print(json.dumps(measure(line.rstrip("\n"))), flush=True)
    else:
        main()

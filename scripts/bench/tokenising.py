"""Time and memory to fill the token cache, against an earlier commit.

python scripts/bench/tokenising.py COMMIT FILE... [--rounds 3]

Each side runs `harness data` in a fresh process with one thread, after a first call that loads its imports. The sides
alternate, and must store the same tokens and targets. A chat with one reply of 15 million characters is added.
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
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
HUGE_CHARS = 15_000_000


def measure(file: str) -> dict[str, Any]:
    from harness.cli.main import main

    with tempfile.TemporaryDirectory() as cache:
        command = ["data", "--json", "loss=sft", "data.workers=1", f"data.cache_dir={cache}"]
        for overrides in (["data.builtin=instructions"], [f"data.path={file}"]):
            began = time.perf_counter()
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                main([*command, *overrides])
            seconds = time.perf_counter() - began
        store = Path(json.loads(printed.getvalue())["cache"])
        digest = hashlib.sha256((store / "ids.bin").read_bytes() + (store / "targets.bin").read_bytes()).hexdigest()
    return {"seconds": seconds, "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3, "digest": digest}


def measure_with(code: Path, file: Path) -> dict[str, Any]:
    variables = os.environ | {"PYTHONPATH": str(code), "TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__, "--measure", str(file)]
    return json.loads(subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commit")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        old, huge = Path(folder), Path(folder, "huge.jsonl")
        archive = subprocess.run(["git", "-C", ROOT, "archive", arguments.commit], stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "-x", "-C", old], input=archive.stdout, check=True)
        huge.write_text(json.dumps({"prompt": "Go on.", "completion": "The tide rises." * (HUGE_CHARS // 15)}))
        for file in (*arguments.files, huge):
            rounds = [[measure_with(code, file) for code in (old, ROOT)] for _ in range(arguments.rounds)]
            if len({side["digest"] for sides in rounds for side in sides}) > 1:
                sys.exit(f"{file} is now read differently, so the times do not compare.")
            for name, side in zip((arguments.commit, "now"), zip(*rounds, strict=True), strict=True):
                seconds = sorted(each["seconds"] for each in side)
                spread = f"{statistics.median(seconds):.2f} s ({seconds[0]:.2f} to {seconds[-1]:.2f})"
                print(
                    f"{file.name:<30}{name:<10}{spread:<28}{max(each['megabytes'] for each in side):,.0f} MB",
                    flush=True,
                )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(sys.argv[2])))
    else:
        main()

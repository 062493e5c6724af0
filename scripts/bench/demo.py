"""Wall time, peak memory per process and held-out loss of `scripts/run`. Linux only.

python scripts/bench/demo.py [OVERRIDES]
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUN = Path(__file__).parents[1] / "run"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        subprocess.run([RUN, *sys.argv[1:], f"hydra.run.dir='{folder}'", "wandb.mode=offline"], check=True)
        seconds = time.perf_counter() - began
        rows = [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
    largest_process = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    print(
        f"\n{rows[-1]['step']} steps in {seconds:.0f} s, at most {largest_process / 1e9:.2f} GB per rank, "
        f"held-out loss {rows[0]['eval/loss']:.3f} -> {rows[-1]['eval/loss']:.3f}"
    )


if __name__ == "__main__":
    main()

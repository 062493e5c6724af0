"""Wall time, peak memory per process and held-out loss of `scripts/run`. Linux only.

python scripts/bench/demo.py [--device KIND] [OVERRIDES]
"""

import argparse
import json
import os
import resource
import subprocess
import tempfile
import time
from pathlib import Path

from devices import ALLOCATOR_LOG, parse_with_device

HERE = Path(__file__).resolve().parent
RUN = HERE.parent / "run"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    options = parse_with_device(parser)
    job, variables = [*options.overrides, f"train.device={options.device}", "wandb.mode=offline"], dict(os.environ)
    if options.device != "cpu":
        job.append(ALLOCATOR_LOG)
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        subprocess.run([RUN, *job, f"hydra.run.dir='{folder}'"], env=variables, check=True)
        seconds = time.perf_counter() - began
        rows = [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
    resident = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    peak = resident if options.device == "cpu" else rows[-1]["memory/peak_bytes"]
    print(
        f"\n{rows[-1]['step']} steps in {seconds:.0f} s, at most {peak / 1e9:.2f} GB per rank on {options.device}, "
        f"held-out loss {rows[0]['eval/loss']:.3f} -> {rows[-1]['eval/loss']:.3f}"
        + (f", accepted length {rows[-1]['eval/accepted_length']:.3f}" if "eval/accepted_length" in rows[-1] else "")
    )


if __name__ == "__main__":
    main()

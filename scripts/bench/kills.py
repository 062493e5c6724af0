"""SIGKILLs an SFT run at seeded random moments and resumes it on 1 to 3 ranks, under DDP and FSDP.

Then it checks that the run finished, trained every example once per epoch, and ends at the undisturbed loss.
"""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import runs

from harness.io.files import read_jsonl

JOB = ["loss=sft", "model=tiny", "data.max_length=96", "data.overlong=truncate", "data.eval_max_examples=8"]
JOB += ["loader.batch_size=7", "train.epochs=3", "checkpoint.every=4", "resume=auto"]
TOLERANCE = 1e-3


def last_step(run: Path) -> int:
    return max((row["step"] for row in read_jsonl(run / "diag" / "indices.jsonl")), default=0)


def kill_once(run: Path, log: Path, rng: random.Random, not_before: int) -> str:
    """Returns the phase in which the kill landed."""
    overrides = [*JOB, f"parallel={rng.choice(['ddp', 'fsdp'])}", f"hydra.run.dir={run}"]
    aim, started = rng.choice(["start-up", "step", "step", "save", "save"]), time.time()

    def is_saving() -> bool:
        return any((run / "checkpoints").glob(".step-*.partial"))

    def is_training() -> bool:
        return "\nTraining " in log.read_text()

    with runs.training(rng.randint(1, 3), overrides, log) as ranks:
        if aim == "start-up":
            time.sleep(rng.uniform(0.1, 1.0))
        else:
            while not (is_training() and last_step(run) >= not_before):
                if ranks.wait(seconds=0.01) or time.time() - started > 300:
                    sys.exit(f"The run was lost:\n{log.read_text()[-3000:]}")
            while aim == "save" and not is_saving():
                time.sleep(0.001)
            time.sleep(rng.uniform(0, 0.05))

        rng.choice(ranks.processes).kill()
        met = "start-up" if not is_training() else "save" if is_saving() else "step"
        time.sleep(rng.uniform(0, 0.2))  # the others see the broken connection, and are then killed too
        for process in ranks.processes:
            process.kill()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return met


def problems(run: Path, baseline: Path) -> list[str]:
    record, epochs = json.loads((run / "run.json").read_text()), defaultdict(list)
    for row in read_jsonl(run / "diag" / "indices.jsonl"):
        epochs[row["epoch"]] += row["indices"]
    everyone = sorted({index for row in read_jsonl(baseline / "diag" / "indices.jsonl") for index in row["indices"]})
    ours, theirs = (list(read_jsonl(folder / "metrics.jsonl")) for folder in (run, baseline))
    gaps = {name: abs(ours[-1][name] - theirs[-1][name]) for name in ("train/loss", "eval/loss")}
    print(
        f"{record['status']} after {len(record['resumes'])} resumes; {len(epochs)} epochs of {len(everyone)} examples"
    )
    print("Final " + ", ".join(f"{name} {ours[-1][name]:.6f} (off by {gap:.1e})" for name, gap in gaps.items()))
    checks = {
        "the run did not finish": record["status"] == "finished",
        "an example was lost or repeated": all(sorted(epoch) == everyone for epoch in epochs.values()),
        "the metrics have a gap or a repeat": [row["step"] for row in ours] == [row["step"] for row in theirs],
        f"the final loss is off by more than {TOLERANCE}": max(gaps.values()) <= TOLERANCE,
    }
    return [problem for problem, holds in checks.items() if not holds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as name:
        baseline, run, log = Path(name, "baseline"), Path(name, "run"), Path(name, "output.log")
        runs.train_to_the_end(1, [*JOB, f"hydra.run.dir={baseline}"], log)
        steps = sorted(rng.randrange(1, last_step(baseline) - 30) for _ in range(options.kills))
        moments = Counter(kill_once(run, log, rng, step) for step in steps)
        print(f"{options.kills} kills in {last_step(baseline)} steps: {dict(moments)}")
        runs.train_to_the_end(2, [*JOB, f"hydra.run.dir={run}"], log)
        sys.exit("; ".join(problems(run, baseline)) or None)


if __name__ == "__main__":
    main()

"""How often the detector names the right rank and cause on two real ranks, beside NVRx's scorer on the same steps.

python scripts/bench/stragglers.py [--trials N] [--healthy N] [--device KIND] [OVERRIDES]

Each fault costs its rank a quarter of a healthy step. A trial is a window that follows another with the same fault,
and is right if exactly that rank and cause are confirmed. NVRx is installed apart, under ~/.cache/lockstep/peers.
"""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from devices import parse_with_device
from two_ranks import TrainingBench, one_layer_model, two_ranks

from harness.diag.clock import StepClock
from harness.diag.stragglers.report import Detector
from harness.engine.observer import Observer, StepRecord
from harness.io.files import read_jsonl
from harness.trace import Listener, listening

SHARE_OF_STEP = 0.25
PROBE = 1.5  # times its share of the work, to see what work costs
NVRX, NVRX_FOLDER = "nvidia-resiliency-ext==0.4.1", Path.home() / ".cache/lockstep/peers/nvrx"
# The sections that FlagScale gives it, and all of ours.
NVRX_SECTIONS = (("forward", "backward"), ("data", "forward", "backward", "optimizer"))


class Nvrx(Listener, Observer):
    """Feeds NVRx's own scorer as its detector would: each section's median wall time on the host."""

    def __init__(self, interval: int) -> None:
        from nvidia_resiliency_ext.straggler import Statistic, reporting

        self.flagged: list[list[set[int]]] = []  # [window][choice of sections], on rank 0
        self._interval, self._median = interval, Statistic.MED
        self._scorers = [reporting.ReportGenerator(["relative_perf_scores"]) for _ in NVRX_SECTIONS]
        self._steps: list[Counter[str]] = []

    def enter(self, name: str) -> None:
        if name == "step":
            self._steps.append(Counter())
        if self._steps:
            self._steps[-1][name] -= time.perf_counter_ns()

    def exit(self, name: str) -> None:
        if self._steps:
            self._steps[-1][name] += time.perf_counter_ns()

    def on_step(self, record: StepRecord) -> None:
        if record.step % self._interval:
            return
        self.flagged.append([])
        for scorer, names in zip(self._scorers, NVRX_SECTIONS, strict=True):
            medians = {
                name: {self._median: statistics.median_low(step[name] for step in self._steps)} for name in names
            }
            if report := scorer.generate_report(medians, {}):
                flagged = report.identify_stragglers()["straggler_sections_relative"]
                self.flagged[-1].append({straggler.rank for each in flagged.values() for straggler in each})
        self._steps.clear()


def windows(bench: TrainingBench, count: int, *fault: str) -> list[dict[str, Any]]:
    """Every rank gets rank 0's reports, with the ranks that NVRx flags."""
    interval = bench.config().diag.straggler.interval
    with tempfile.TemporaryDirectory() as folder:
        nvrx = Nvrx(interval)
        with listening(nvrx), bench.watching(Path(folder), *(f"diag.fault.{word}" for word in fault)) as observers:
            bench.train(count * interval, [*observers, nvrx])
        reports = zip(read_jsonl(Path(folder, "diag/stragglers.jsonl")), nvrx.flagged, strict=False)
        return bench.world.gather([{**report, "nvrx": flagged} for report, flagged in reports])[0]


def busy_ms(reports: list[dict[str, Any]], rank: int) -> float:
    return statistics.median(
        sum(each["ranks"][rank][f"{part}_ms"] for part in ("data", "compute", "gc")) for each in reports
    )


def transfer_ms(reports: list[dict[str, Any]]) -> float:
    return statistics.median(min(row["wait_ms"] for row in each["ranks"]) for each in reports)


def collectives_per_step(bench: TrainingBench) -> int:
    with StepClock(bench.world.device) as clock:
        bench.train(1)
    return bench.world.gather(sum(phase == "wait" for (phase, _), _ in clock.last.spans()))[0]


def measure(bench: TrainingBench, trials: int, healthy: int) -> None:
    say = print if bench.world.is_main else lambda *_: None
    baseline = windows(bench, healthy + 1)[1:]
    step_ms = statistics.median(
        sum(value for key, value in each["ranks"][0].items() if "_ms" in key) for each in baseline
    )
    probe = windows(bench, 1, "kind=work", "rank=0", f"size={PROBE}")
    work = 1 + (PROBE - 1) * SHARE_OF_STEP * step_ms / max(busy_ms(probe, 0) - busy_ms(probe, 1), 1e-3)
    compute_ms = statistics.median(each["ranks"][0]["compute_ms"] for each in baseline)
    sizes = {
        "work": work,
        "slow": 1 + SHARE_OF_STEP * step_ms / compute_ms,
        "link": SHARE_OF_STEP * step_ms / 1000 / collectives_per_step(bench),
    }

    say(f"\n{bench.config().parallel.kind}: a step takes {step_ms:.1f} ms; the work drill deals {work:.2f} shares.")
    say("NVRx columns: only the right rank / an innocent rank accused.")
    say("| Fault | Measured excess | Ours right | NVRx, 2 sections | NVRx, 4 sections |\n|---|---|---|---|---|")
    for kind, rank in itertools.product(("device", "slow", "work", "data", "gc", "link"), range(2)):
        size = sizes.get(kind, SHARE_OF_STEP * step_ms / 1000)
        reports = windows(bench, trials + 1, f"kind={kind}", f"rank={rank}", f"size={size:.6f}")[1:]
        cause = "device" if kind == "slow" else kind
        named = [[(each["rank"], each["cause"]) for each in report["stragglers"]] for report in reports]
        wrong = [str(each) for each in named if each != [(rank, cause)]]
        excess = (busy_ms(reports, rank) - busy_ms(reports, 1 - rank)) / step_ms
        if kind == "link":
            excess = (transfer_ms(reports) - transfer_ms(baseline)) / step_ms
        theirs = [
            f"{sum(ranks == {rank} for ranks in flagged)} / {sum(bool(ranks - {rank}) for ranks in flagged)}"
            for flagged in zip(*(report["nvrx"] for report in reports), strict=True)
        ]
        ours = " ".join([f"{trials - len(wrong)} of {trials}", *wrong])
        say(f"| {kind} on rank {rank} | {excess:.0%} | {ours} | {' | '.join(theirs)} |")
    suspected, confirmed = (sum(bool(report[kind]) for report in baseline) for kind in ("suspects", "stragglers"))
    theirs = [str(sum(map(bool, flagged))) for flagged in zip(*(report["nvrx"] for report in baseline), strict=True)]
    say(f"Of {healthy} healthy windows, {suspected} had a suspect and {confirmed} confirmed a straggler.")
    say(f"NVRx accused a rank in {' and '.join(theirs)} of them.")


def analyse_many_ranks(ranks: int = 4096, steps: int = 50, slow: int = 1234) -> None:
    rng = np.random.default_rng(0)
    rows = np.abs(rng.normal([0.01, 0.08, 0, 0.01, 0.001, 1000], [0.001, 0.004, 0, 0.001, 0, 50], (ranks, steps, 6)))
    rows[slow, :, 0] += 0.025
    sections = {name: rng.uniform(0.02, 0.021, ranks).tolist() for name in ("data", "forward", "backward", "optimizer")}
    detector, began = Detector([f"host{rank // 8}" for rank in range(ranks)], threshold=0.1), time.perf_counter()
    named = [(each["rank"], each["cause"]) for each in detector.report(steps, rows, sections)["suspects"]]
    print(f"{ranks:,} ranks by {steps} steps: {time.perf_counter() - began:.2f} s, naming {named} (late: {slow}).")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=10, help="per cause and rank under DDP; FSDP gets a tenth")
    parser.add_argument("--healthy", type=int, default=100, help="windows without a fault; FSDP gets a twentieth")
    parser.add_argument("overrides", nargs="*")
    options = parse_with_device(parser, least=2)
    if not NVRX_FOLDER.exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", NVRX_FOLDER, NVRX], check=True
        )
    sys.path.append(str(NVRX_FOLDER))
    with two_ranks(options.device) as world:
        if world.is_main:
            analyse_many_ranks()
        overrides = [one_layer_model(world), "loader.batch_size=8", *options.overrides]
        measure(TrainingBench(world, overrides), options.trials, options.healthy)
        sharded = TrainingBench(world, ["parallel=fsdp", *overrides])
        measure(sharded, max(1, options.trials // 10), max(1, options.healthy // 20))


if __name__ == "__main__":
    main()

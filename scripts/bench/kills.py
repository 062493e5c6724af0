"""A seeded campaign of faults against SFT, a draft and iBOT, resuming on 1 to 3 ranks under DDP and FSDP.

Each launch gets one fault, and the next uses the command that it printed, if any. Every run must then finish, train
each example once per epoch, end at the undisturbed loss, reach a mock W&B server whole, and hold no secret.
It runs in a mount namespace of its own, for a disk that it can fill and a cache that it can make read-only.
"""

import argparse
import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from devices import most_ranks, parse_with_device
from faults import FAULTS, TIMEOUT, Fault, expect, saved_step
from launches import CampaignError, Launch

from harness.config.compose import as_override
from harness.io.files import read_jsonl
from harness.io.run_folder import RunFolder

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parents[1]))
from tests.support.wandb_server import KEY, wandb_server  # noqa: E402

TEXT = ["data.max_length=96", "data.overlong=truncate"]
JOBS = {
    "sft": ["loss=sft", *TEXT],
    "dspark": ["loss=dspark", "loss.feature_cache=true", "loss.decode_prompts=0", *TEXT],
    "ibot": ["loss=ibot", "loss.probe.steps=0", "data.bank_max_examples=8"],
}
COMMON = ["model=tiny", "data.limit=150", "data.eval_max_examples=8", "loader.batch_size=7", "train.epochs=3"]
COMMON += ["checkpoint.every=4", f"diag.watchdog.timeout={TIMEOUT}", "wandb.timeout=3", "resume=auto"]
COMMON += ["train.precision=fp32"]  # on an accelerator too, for `TOLERANCE`
COMMON += ["+observers.pacer._target_=launches.Pacer"]
SECRET = "made-up-token-of-the-campaign"
TOLERANCE = 1e-3
_LAST_STEPS = 5  # a fault that is not aimed at the end comes before them, so that a save follows it


@dataclass
class Run:
    job: str
    folder: RunFolder
    control: Path
    device: str
    printed: str = ""  # by the last launch

    def launch(self, rng: Random, hold_at: int = -1) -> Launch:
        command = re.search(r"harness train (.resume=.*)", self.printed)
        first = [
            *JOBS[self.job],
            *COMMON,
            f"train.device={self.device}",
            as_override("hydra.run.dir", str(self.folder.path)),
        ]
        overrides = [*(shlex.split(command[1]) if command else first), f"parallel={rng.choice(['ddp', 'fsdp'])}"]
        overrides.append(f"+observers.pacer.api_key={SECRET}")
        return Launch(self.folder, self.control, overrides, rng.randint(1, most_ranks(self.device, 3)), hold_at)

    def run_with(self, launch: Launch, fault: Fault, rng: Random) -> None:
        try:
            with launch.cleanup:
                fault.inject(launch, rng)
            self.printed = launch.printed
            expect(launch.longest_silence <= fault.silence_limit, f"It was silent for {launch.longest_silence:.1f} s.")
            expect("Traceback" not in self.printed and SECRET not in self.printed, "It printed what it should not.")
        except CampaignError as error:
            raise CampaignError(f"{error}\n{launch.ranks} ranks, {launch.overrides}\n{launch.printed}") from None

    def finish(self, launch: Launch) -> None:
        def undisturbed(launch: Launch, _: Random) -> None:
            launch.start()
            expect(launch.finish() == "finished", "The run did not finish.")

        if not (self.folder.is_run and self.folder.read_metadata()["status"] == "finished"):
            self.run_with(launch, Fault(undisturbed, silence_limit=60), Random())


@dataclass
class Results:
    silences: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # by kind of fault
    gaps: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # by job; one per run
    problems: int = 0

    @contextmanager
    def checking(self) -> Iterator[None]:
        try:
            yield
        except CampaignError as error:
            self.problems += 1
            print(f"PROBLEM: {error}", flush=True)

    def show(self) -> None:
        print(f"\n{'Fault':<36}{'Count':>6}{'Longest silence':>17}")
        for name in filter(self.silences.get, FAULTS):
            print(f"{name:<36}{len(self.silences[name]):>6}{max(self.silences[name]):>15.1f} s")
        for job, gaps in self.gaps.items():
            print(f"{job}: {len(gaps)} runs finished, with a final loss off by at most {max(gaps):.1e}")


def check(run: RunFolder, baseline: RunFolder) -> float:
    """Returns how far the final training and held-out losses are from the baseline's."""
    epochs = defaultdict(list)
    for row in read_jsonl(run.diag.indices):
        epochs[row["epoch"]] += row["indices"]
    examples = sorted({index for row in read_jsonl(baseline.diag.indices) for index in row["indices"]})
    expect([sorted(epoch) for epoch in epochs.values()] == [examples] * 3, "An example was lost or repeated.")
    ours, theirs = list(run.read_metrics()), list(baseline.read_metrics())
    steps = [row["step"] for row in theirs]
    expect([row["step"] for row in ours] == steps, "The metrics have a gap or a repeat.")
    expect(any(run.export.glob("*.safetensors")), "There is no export.")
    with wandb_server() as server:
        account = {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": KEY, "WANDB_MODE": "online"}
        command = [sys.executable, "-c", "from harness.cli.main import main; main()", "sync", run.path]
        synced = subprocess.run(command, env=os.environ | account, capture_output=True, text=True, check=False)
        sent = [[row["_step"] for row in rows] for rows in server.histories.values()]
        expect(sent == [steps], f"W&B has the steps {sent}.\n{synced.stdout}{synced.stderr}")
    leaks = [path for path in run.path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]
    expect(not leaks, f"The secret is in {leaks}.")
    return max(abs(ours[-1][name] - theirs[-1][name]) for name in ("train/loss", "eval/loss"))


def campaign(root: Path, kinds: list[str], jobs: list[str], device: str, rng: Random, results: Results) -> None:
    baselines = {job: Run(job, RunFolder(root / job), root, device) for job in jobs}
    for baseline in baselines.values():
        (launch := baseline.launch(rng)).ranks = 1
        baseline.finish(launch)
    for number, job in enumerate(itertools.cycle(jobs)):
        if not kinds:
            return
        run = Run(job, RunFolder(root / "disk" / f"run {number}, [loss={job}]"), root, device)
        steps = baselines[job].folder.last_metrics()["step"]
        while kinds and not run.folder.export.exists():
            fault, launch = FAULTS[kinds[-1]], run.launch(rng)
            launch.hold_at = saved_step(launch) + rng.randint(1, 5)
            if launch.hold_at > steps - _LAST_STEPS:
                break
            launch.hold_at = steps - 1 if fault.at_the_end else launch.hold_at
            print(f"{len(kinds):>3} to go: {job}, step {launch.hold_at}: {kinds[-1]}", flush=True)
            with results.checking():
                run.run_with(launch, fault, rng)
            results.silences[kinds.pop()].append(launch.longest_silence)
        with results.checking():
            run.finish(run.launch(rng))
            results.gaps[job].append(gap := check(run.folder, baselines[job].folder))
            expect(gap <= TOLERANCE, f"The final loss is off by {gap:.1e}.")
        shutil.rmtree(run.folder.path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", "--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--job", action="append", choices=JOBS, help="default: all, in turn")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the faults whose name has this text")
    options = parse_with_device(parser, least=2)
    if "CONTROL" not in os.environ:
        with tempfile.TemporaryDirectory() as root:
            command = ["unshare", "--map-root-user", "--mount", sys.executable, *sys.argv]
            sys.exit(subprocess.run(command, env=_environment(Path(root)), check=False).returncode)

    root, rng, results = Path(os.environ["CONTROL"]), Random(options.seed), Results()
    (root / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256m", "none", root / "disk"], check=True)
    names = [name for name in FAULTS if options.only in name]
    kinds = list(itertools.islice(itertools.cycle(names), options.faults))
    rng.shuffle(kinds)
    campaign(root, kinds, options.job or list(JOBS), options.device, rng, results)
    results.show()
    sys.exit(f"{results.problems} checks failed." if results.problems else None)


def _environment(root: Path) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")} | {
        "CONTROL": str(root),
        "CONTROL_VALUE": SECRET,
        "HARNESS_CACHE": str(root / "cache"),
        "HOME": str(root),
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(HERE),
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB__DISABLE_STATS": "true",
        "WANDB__STATS_COREWEAVE_METADATA_BASE_URL": "http://127.0.0.1:9",
    }


if __name__ == "__main__":
    main()

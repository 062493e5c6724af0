"""Real training runs on `LocalRanks`, which spares each launch the seconds that its imports take."""

import atexit
import os
import re
import resource
import signal
import sys
from pathlib import Path

from harness.cli import train
from harness.verify.local_ranks import LocalRanks

_VARIABLES = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "TOKENIZERS_PARALLELISM": "false"}


def training(ranks: int, overrides: list[str], log: Path, *, ignore_hang_up: bool = False) -> LocalRanks:
    """Enter it to start the ranks. Each leads a process group, so that a kill can take its children too."""
    if log.is_file():  # and no pipe or terminal
        log.write_text("")
    variables = {"OMP_NUM_THREADS": "1", **os.environ, **_VARIABLES}
    return LocalRanks(ranks, _train, overrides, ignore_hang_up, output=(log, log), variables=variables)


def finish(ranks: LocalRanks, log: Path) -> list[int]:
    """Wait for the end of the run. Returns each rank's peak resident memory, in bytes."""
    while not ranks.wait(seconds=1):
        pass
    if any(process.exitcode for process in ranks.processes):
        sys.exit(f"A run failed:\n{log.read_text()[-3000:]}")
    return [1024 * int(peak) for peak in re.findall(r"peak_kib=(\d+)", log.read_text())]


def train_to_the_end(ranks: int, overrides: list[str], log: Path) -> list[int]:
    with training(ranks, overrides, log) as started:
        return finish(started, log)


def _train(overrides: list[str], ignore_hang_up: bool) -> None:
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_IGN if ignore_hang_up else signal.SIG_DFL)
    sys.argv = ["harness/train.py", *overrides]
    try:
        train.main()
    finally:
        atexit._run_exitfuncs()  # which multiprocessing skips; W&B's service ends there
        print(f"peak_kib={resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}", flush=True)

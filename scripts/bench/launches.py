"""One launch of the fault campaign: started, held at a step so that a fault can be aimed, and watched to its end."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import runs

from harness.api import Observer, StepRecord, World, progress
from harness.io.run_folder import RunFolder

_STEP_SECONDS = 0.04
_GIVE_UP_SECONDS = 120.0
_SHUTDOWN_SECONDS = 4.0  # from SIGTERM to SIGKILL for the peers of a rank that failed; torchrun gives them 30


class Pacer(Observer):
    """Runs in the ranks. It slows the steps, and holds rank 0 after step $HOLD_AT until the file `go` exists."""

    def __init__(self, world: World, api_key: str) -> None:
        self._rank, self._control = world.rank, Path(os.environ["CONTROL"])
        if api_key != os.environ["CONTROL_VALUE"]:
            raise ValueError("The resume did not bring the secret back.")

    def on_step(self, record: StepRecord) -> None:
        hold_at = int(os.environ["HOLD_AT"])
        if self._rank == 0:
            time.sleep(_STEP_SECONDS)
        if self._rank == 0 and record.step == hold_at:
            (self._control / "reached").touch()
            while not (self._control / "go").exists():
                progress("Held", 1, 1)
                time.sleep(0.005)
        if self._rank == 1 and record.step == hold_at + 1 and (self._control / "hang").exists():
            while True:
                ctypes.PyDLL(None).sleep(1000)  # PyDLL keeps the GIL


class CampaignError(Exception):
    pass


@dataclass
class Launch:
    """A fault sets its fields, calls `start`, injects the fault, and calls `finish`."""

    run: RunFolder
    control: Path
    overrides: list[str]
    ranks: int
    hold_at: int
    cleanup: ExitStack = field(default_factory=ExitStack)
    longest_silence: float = 0.0  # seconds after the fault with no output, no step, and a rank still alive
    launcher: subprocess.Popen[bytes] | None = None

    @property
    def output(self) -> Path:
        return self.control / "output"

    @property
    def printed(self) -> str:
        return self.output.read_text()

    def start(self, *, torchrun: bool = False, output: Path | None = None, ignore_hang_up: bool = False) -> None:
        """Without torchrun the ranks are forked, which spares them their imports."""
        for name in ("reached", "go", "hang"):
            (self.control / name).unlink(missing_ok=True)
        self.output.write_text("")
        os.environ["HOLD_AT"] = str(self.hold_at)
        if torchrun:
            options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={self.ranks}"]
            command = [sys.executable, "-m", "torch.distributed.run", *options, "-m", "harness.train", *self.overrides]
            with self.output.open("ab") as file:
                self.launcher = subprocess.Popen(command, stdout=file, stderr=file)
            self.cleanup.callback(self.launcher.wait)
            self.cleanup.callback(self.launcher.kill)
        else:
            forked = runs.training(self.ranks, self.overrides, output or self.output, ignore_hang_up=ignore_hang_up)
            self._forked = self.cleanup.enter_context(forked)
            self.pids = [process.pid for process in self._forked.processes]

    def reach_hold(self) -> None:
        self.wait_for((self.control / "reached").exists)
        if self.launcher:
            self.pids = list(children_of(self.launcher.pid))
        if self.run.read_metadata()["status"] != "running":
            raise CampaignError("A live run was taken for a killed one.")

    def release(self) -> None:
        (self.control / "go").touch()

    def wait_for(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _GIVE_UP_SECONDS
        while not condition():
            has_ended = self.launcher.poll() is not None if self.launcher else not any(map(is_alive, self.pids))
            if has_ended or time.monotonic() > deadline:
                raise CampaignError("The launch never reached the moment of its fault.")
            time.sleep(0.002)

    def finish(self) -> str:
        """Returns the run's status once every rank has left."""
        self.release()
        signs, changed, failed = None, time.monotonic(), None
        while any(map(is_alive, self.pids)):
            now = time.monotonic()
            self.longest_silence = max(self.longest_silence, now - changed)
            if self.longest_silence > _GIVE_UP_SECONDS:
                raise CampaignError("The launch hangs.")
            sizes = [path.stat().st_size for path in (self.output, self.run.metrics) if path.exists()]
            if sizes != signs:
                signs, changed = sizes, now
            if not self.launcher and any(process.exitcode for process in self._forked.processes):  # as torchrun does
                if failed is None:
                    failed = now
                    self.signal_ranks(signal.SIGTERM)
                elif now - failed > _SHUTDOWN_SECONDS:
                    self.signal_ranks(signal.SIGKILL)
            time.sleep(0.02)
        return self.run.read_metadata()["status"] if self.run.is_run else "killed"

    def signal_ranks(self, number: int) -> None:
        for pid in filter(is_alive, self.pids):
            with suppress(ProcessLookupError):
                os.kill(pid, number)


def children_of(parent: int) -> dict[int, str]:
    """Their names, by process id."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            name, _, rest = path.read_text().partition("(")[2].rpartition(") ")
            if int(rest.split()[1]) == parent:
                found[int(path.parent.name)] = name
    return found


def is_alive(pid: int) -> bool:
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False
    return "State:\tZ" not in status or "Threads:\t1\n" not in status  # its files stay open until its last thread ends

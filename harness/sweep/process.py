"""One rank of one job, in a process of its own, so that its crash or hang ends nothing else."""

import atexit
import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals

from harness.diag import autoload
from harness.distributed.launcher import LAUNCHER
from harness.imports import import_frozen
from harness.run.hydra_job import train_job
from harness.run.preload import SLOW_IMPORTS
from harness.run.signals import stop_signals
from harness.run.spec import JobResult, JobSpec
from harness.terminal import guard_output, show_warnings

GRACE_SECONDS = 30.0  # to close its files once a peer has failed, as under torchrun
_HEARTBEAT_SECONDS = 1.0
_PR_SET_PDEATHSIG = 1


def prepare_to_fork() -> None:
    for module in (*SLOW_IMPORTS, "wandb"):
        import_frozen(module)
    gc.freeze()  # or a job's first collection would copy every page that it inherits


class JobProcess:
    """With `console`, all that it prints goes to that file."""

    def __init__(
        self, spec: JobSpec, folder: Path, variables: Mapping[str, str], start_method: str, console: Path | None
    ) -> None:
        context: Any = multiprocessing.get_context(start_method)
        self._results, sender = context.Pipe(duplex=False)
        unchecked = replace(spec, config=None)  # type: ignore[arg-type]  # it may refer to a user's class
        arguments = (unchecked, folder, HydraConfig.instance().cfg, dict(variables), console, sender)
        self._process = context.Process(target=_main, args=arguments)
        before = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())  # until it has dropped our handlers
        try:
            self._process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        self._sender = sender  # kept open, so that reading never meets the end of the file
        watchdog = spec.config.diag.watchdog
        self._patience = max(watchdog.patience, watchdog.timeout) if watchdog.enabled else float("inf")
        self._result: JobResult | None = None
        self._kill_reason: str | None = None
        self._silent, self._time_left, self._polled = 0.0, float("inf"), time.monotonic()

    def poll(self) -> JobResult | None:
        """The result, once the process has ended. Call it several times a second."""
        # Capped, since time in which this process was suspended does not count.
        elapsed, self._polled = min(time.monotonic() - self._polled, _HEARTBEAT_SECONDS), time.monotonic()
        self._silent, self._time_left, code = self._silent + elapsed, self._time_left - elapsed, self._process.exitcode
        while self._results.poll():
            self._silent = 0.0
            if result := self._results.recv():
                self._result = result
                self.end_soon()
        if code is not None:
            return self._result or self._death(code)
        if self._silent > self._patience:  # its own watchdog cannot run
            self.kill(f"held the GIL or was suspended for {self._patience:g} s (diag.watchdog.patience)")
        elif self._time_left < 0:
            self.kill(f"did not end within {GRACE_SECONDS:g} s of another rank's failure")
        return None

    def end_soon(self) -> None:
        """A rank that waits in a device's collective never learns that its peer is gone."""
        self._time_left = min(self._time_left, GRACE_SECONDS)

    def send_signal(self, number: int) -> None:
        if self._process.exitcode is None:
            os.kill(self._process.pid, number)

    def kill(self, reason: str) -> None:
        self._kill_reason = self._kill_reason or reason
        self._process.kill()

    def _death(self, code: int) -> JobResult:
        if code >= 0:
            return JobResult("failed", error=f"exited with status {code}")
        name = signal.Signals(-code).name
        if -code in stop_signals():  # before the job had its handlers
            return JobResult("stopped", signal=name, error=f"was stopped by {name} as it started")
        hint = ", which often means out of memory" * (-code == signal.SIGKILL)
        return JobResult("failed", error=self._kill_reason or f"was killed by {name}{hint}")


def _main(
    spec: JobSpec, folder: Path, hydra: Any, variables: dict[str, str], console: Path | None, parent: Connection
) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # killing a rank kills its job
    for number in stop_signals():
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())
    atexit._clear()  # those are the parent's, and one of them deletes W&B's temporary folder
    threading.Thread(target=_send_heartbeats, args=(parent,), name="heartbeat", daemon=True).start()
    status = 1
    try:
        _redirect(console)
        os.environ.update(variables)
        autoload.restore(spec.autoload)
        setup_globals()
        HydraConfig.instance().cfg = hydra
        job = replace(spec, config=spec.checked(spec.settings, [], spec.composer, spec.autoload).config)
        LAUNCHER.enter_child(job.config.diag.watchdog.timeout)
        parent.send(train_job(replace(job, started=time.monotonic()), folder))
        status = 0
    except SystemExit as ended:
        status = ended.code if isinstance(ended.code, int) else 1
    except Exception:
        traceback.print_exc()
    finally:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)  # Python's own shutdown takes half a second, and may wait for a device's collective


def _redirect(console: Path | None) -> None:
    if console:
        console.parent.mkdir(parents=True, exist_ok=True)
        with console.open("ab") as file:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(file.fileno(), stream.fileno())
    guard_output()
    show_warnings()


def _send_heartbeats(parent: Connection) -> None:
    while True:
        parent.send(None)
        time.sleep(_HEARTBEAT_SECONDS)

"""What each rank of a sweep does: it waits for a job, starts a process for its part of it, and reports how that ended.

It trains nothing itself, so it holds no accelerator, and outlives whatever the job does.
"""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from dataclasses import replace
from pathlib import Path
from types import FrameType

import torch

from harness.distributed import launcher
from harness.distributed.launcher import LAUNCHER, LauncherLostError
from harness.errors import UserError
from harness.io.run_folder import RunFolder
from harness.run.hydra_job import HydraRuntime
from harness.run.launch import Launch, checked_job
from harness.run.pruning import Cutoffs
from harness.run.signals import stop_signals
from harness.run.spec import JobResult, JobSpec, SweepJob
from harness.sweep.jobs import Job
from harness.sweep.mailbox import END, Mailbox, Message
from harness.sweep.process import JobProcess, prepare_to_fork
from harness.sweep.scheduler import Scheduler

_POLL_SECONDS = 0.02


class Worker:
    def __init__(self, launch: Launch, hydra: HydraRuntime) -> None:
        self._launch, self._hydra, self._directory = launch, hydra, Path.cwd()
        self.mailbox = Mailbox(launch.jobs[0].config.train.timeout)
        self._scheduler: Scheduler | None = None
        self._assigned: Message | None = None
        self._running: tuple[int, JobProcess] | None = None  # with the job's number
        self._signal: int | None = None
        self._has_told_of_signal = False
        self.last_result: JobResult | None = None
        self._ending: list[JobResult] | None = None
        self._start_method = launch.jobs[0].config.sweep.start_method
        if self._start_method == "auto":
            # A driver does not survive a fork, and libraries read their variables only when they are imported.
            is_plain = not torch.accelerator.device_count() and not launch.command.per_job_variables
            self._start_method = "fork" if is_plain else "spawn"
        if self._start_method == "fork":
            prepare_to_fork()

    def lead(self, scheduler: Scheduler) -> None:
        """On rank 0, until no job is left."""
        self._scheduler = scheduler
        scheduler.dispatch()
        self._work(until=lambda: scheduler.is_done)
        self._scheduler = None

    def follow(self) -> list[JobResult]:
        """Until rank 0 ends the sweep. Returns what decides the exit status."""
        self._work(until=lambda: self._ending is not None)
        return self._ending or []

    @contextmanager
    def _passing_on_signals(self) -> Iterator[None]:
        def handle(number: int, _: FrameType | None) -> None:
            self._signal = self._signal or number
            if self._running:
                self._running[1].send_signal(number)

        handlers = {number: signal.signal(number, handle) for number in stop_signals()}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _work(self, until: Callable[[], bool]) -> None:
        with self._passing_on_signals():
            while not until():
                self._serve()
                if message := self._assigned:
                    self._assigned = None
                    self.last_result = self._run(message)
                    self.mailbox.send(0, "ended", result=self.last_result)
                elif self._ending is None:
                    LAUNCHER.raise_if_lost()

    def _serve(self) -> None:
        if self._signal and not self._has_told_of_signal:
            self._has_told_of_signal = True
            self.mailbox.send(0, "signal", result=JobResult("stopped", signal=signal.Signals(self._signal).name))
        match message := self.mailbox.receive(_POLL_SECONDS) or {}:
            case {"kind": "job"}:
                self._assigned = message
            case {"kind": "ended" | "signal"} if self._scheduler:
                with chdir(self._directory):  # from inside a job of Hydra's
                    self._scheduler.handle(message)
            case {"kind": "peer failed", "number": number} if self._running and self._running[0] == number:
                self._running[1].end_soon()
            case {"kind": "stop"} if self._running and not self._signal:
                self._running[1].send_signal(signal.SIGTERM)
            case {"kind": "lost"}:
                raise LAUNCHER.lost("has exited")
            case {"kind": kind, "results": results} if kind == END:
                self._ending = [JobResult(*each) for each in results]

    def _run(self, message: Message) -> JobResult:
        job = Job(message["number"], message["point"], Path(message["folder"]), message["name"])
        command = self._launch.command
        cutoffs = message["cutoffs"] and Cutoffs(*message["cutoffs"])
        cutoffs = cutoffs and cutoffs._replace(by_step={int(step): each for step, each in cutoffs.by_step.items()})
        try:  # a search's values may be fine one by one, but not together
            config = command.config(job.point, job.number, job.folder)
            spec = checked_job(command, config, self._launch.jobs[0].autoload)
        except UserError as error:
            return JobResult("failed", error=f"refused the config: {str(error).rstrip('.')}")
        spec = replace(spec, sweep=SweepJob(job.number, job.name, cutoffs))
        console = None if message["is_alone"] else RunFolder(job.folder).console_log
        return self._hydra.job(config, lambda: self._supervise(spec, job, range(*message["group"]), console))

    def _supervise(self, spec: JobSpec, job: Job, group: range, console: Path | None) -> JobResult:
        variables = {"RANK": str(group.index(self.mailbox.rank)), "WORLD_SIZE": str(len(group))}
        if self.mailbox.size > 1:
            variables["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # if the launcher hosts no store, rank 0 does by now
        process = JobProcess(spec, job.folder, variables if "RANK" in os.environ else {}, self._start_method, console)
        self._running = job.number, process
        if self._signal:
            process.send_signal(self._signal)
        try:
            while (result := process.poll()) is None:
                self._serve()
        except LauncherLostError:
            while (result := process.poll()) is None:  # it notices too, and saves
                time.sleep(_POLL_SECONDS)
            self.last_result = result
            raise
        finally:
            self._running = None
            process.kill("was ended with its sweep")
        if result.signal == launcher.EXIT:
            self.last_result = result
            raise LAUNCHER.lost("has exited")
        return result

"""Ends a job in which no rank makes progress, and reports which rank caused the hang.

The training thread only records the time whenever a scope opens or closes. A background thread does the rest.
"""

import faulthandler
import json
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from harness.diag.config import IS_A_DRILL, FaultConfig, WatchdogConfig
from harness.diag.watchdog.status import (
    RankStatus,
    frozen_stack,
    hang_report,
    phase_of,
    rank_status,
    source_line,
    training_stack,
)
from harness.distributed.world import World
from harness.io.run_folder import DiagDir
from harness.redaction import redact
from harness.terminal import say
from harness.trace import Listener, listening

EXIT_HANG = 3
log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5  # or twice that, with a timeout of a minute or more
_RESPONSE_SECONDS = 3.0  # a healthy rank's watchdog responds within this time
_ABORT_SECONDS = 4.0  # the time that `on_abort` gets before the process exits
# `timeout` applies inside these scopes, and `patience` elsewhere. Evaluation's micro-batches are "forward" too.
_STEP_SCOPES = {"step", "forward", "observe"}
_COMPILING = ("/torch/_dynamo/convert_frame", "/torch/_inductor/compile_fx", "/torch/_inductor/codecache")
_NO_TIMEOUT = ("/huggingface_hub/", "/filelock/")  # no limit: downloads time out themselves; a lock is another job's


class Watchdog(Listener):
    def __init__(self, config: WatchdogConfig, world: World, diag: DiagDir, logs: Path) -> None:
        self._config, self._world, self._channel, self._diag, self._logs = config, world, world.channel, diag, logs
        self._scopes: list[str] = []
        self._last_progress, self._started_ns = time.monotonic(), time.time_ns()
        self._stop, self._cleanup = threading.Event(), ExitStack()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._collective_failed = False
        self._report: dict[str, Any] | None = None
        self.step = 0  # the one that is running, or the last
        self.on_abort: Callable[[str], None] = lambda verdict: None  # called on another thread, before the exit
        self.drill: FaultConfig | None = None
        self.is_training: Callable[[], bool] = lambda: True  # once it is false, this rank no longer answers

    def __enter__(self) -> Self:
        (dump := self._dump_file(self._world.rank)).parent.mkdir(exist_ok=True)
        self._cleanup.callback(dump.unlink, missing_ok=True)
        self._dump = self._cleanup.enter_context(dump.open("a"))
        self._cleanup.callback(faulthandler.cancel_dump_traceback_later)
        self._cleanup.enter_context(listening(self))
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._stop.set()
        self._thread.join()
        self._cleanup.close()

    def enter(self, name: str) -> None:
        self.step += name == "step"
        self._scopes.append(name)
        self._last_progress = time.monotonic()

    def exit(self, name: str) -> None:
        self._scopes.pop()
        self._last_progress = time.monotonic()

    def progress(self, task: str, done: int, total: int) -> None:
        self._last_progress = time.monotonic()

    def find_lost_rank(self) -> str | None:
        """Call from the training thread after a collective fails. Returns the hang report's verdict, if any."""
        self._collective_failed = True
        self._thread.join()
        return self._report["verdict"] if self._report else None

    def _watch(self) -> None:
        last_heartbeat, heartbeat_seen = 0, time.monotonic()
        pause = _POLL_SECONDS * (2 if self._config.timeout >= 60 else 1)
        while not self._stop.wait(pause):
            if not self.is_training():
                faulthandler.cancel_dump_traceback_later()
                return
            # This timer runs in C, and fires only if this thread cannot get the GIL for a whole timeout.
            faulthandler.dump_traceback_later(self._config.timeout + pause, file=self._dump)
            if os.fstat(self._dump.fileno()).st_size:  # of a pause that is over
                self._dump.truncate(0)
            scopes, overdue = list(self._scopes), self._is_overdue()
            if (heartbeat := self._channel.heartbeat(alive=not overdue)) != last_heartbeat:
                last_heartbeat, heartbeat_seen = heartbeat, time.monotonic()
            self._channel.post(f"position{self._world.rank}", [self.step, scopes])
            # Outside a step, a peer may hold the GIL for a long time just to load a large file.
            in_step = _STEP_SCOPES.intersection(scopes)
            grace = _RESPONSE_SECONDS if in_step else max(_RESPONSE_SECONDS, self._config.timeout)
            if self._collective_failed or (overdue and time.monotonic() - heartbeat_seen > grace):
                self._channel.post("hang_suspected", True)
            if self._channel.read("hang_suspected"):
                self._report_hang()
                return
            # A device collective never returns once a peer has failed, so exit from here.
            is_blocked = scopes and time.monotonic() - self._last_progress > _RESPONSE_SECONDS
            if is_blocked and self._world.device.type != "cpu" and (failure := self._world.first_failure()):
                self._abort(failure)

    def _is_overdue(self) -> bool:
        stalled = time.monotonic() - self._last_progress
        if stalled < self._config.timeout:
            return False
        stack = "\n".join(training_stack())
        if any(library in stack for library in _NO_TIMEOUT):
            return False
        in_step = _STEP_SCOPES.intersection(self._scopes) and not any(module in stack for module in _COMPILING)
        return bool(in_step) or stalled > self._config.patience

    def _report_hang(self) -> None:
        """Every rank posts its status. The lowest rank that responds writes the report, and then all exit."""
        world, channel = self._world, self._channel
        own = rank_status(world.rank, self.step, [*self._scopes, *["wait"] * self._collective_failed], self._started_ns)
        channel.post(f"rank{world.rank}", own)
        ranks = _poll(lambda: [channel.read(f"rank{rank}") for rank in range(world.size)], all, _RESPONSE_SECONDS)
        if any(ranks[: world.rank]):
            self._report = _poll(lambda: channel.read("report"), bool, 2 * _RESPONSE_SECONDS)
        if self._report is None:
            self._report = hang_report([status or self._last_known_status(rank) for rank, status in enumerate(ranks)])
            if self._is_drill(self._report["culprits"]):
                self._report |= {"drill": True, "verdict": f"{self._report['verdict']} {IS_A_DRILL}"}
            self._publish(self._report)
        if not self._collective_failed:  # otherwise the training thread is not stuck, and shuts the job down itself
            self._abort(self._report["verdict"])

    def _is_drill(self, culprits: list[int]) -> bool:
        drill = self.drill
        if not (drill and drill.kind in ("hang", "kill") and self._diag.drill_marker(drill.kind).exists()):
            return False
        return self.step == drill.step and bool(culprits) and all(map(drill.affects, culprits))

    def _last_known_status(self, rank: int) -> RankStatus:
        """The rank may have run many steps after its last post, so that is not given as where it is now."""
        step, scopes = self._channel.read(f"position{rank}") or (0, list[str]())
        stack = frozen_stack(self._dump_file(rank))
        position = {"step": None, "phase": None, "scopes": None, "line": source_line(stack), "stack": stack}
        last_seen = {"step": step, "phase": phase_of(scopes), "scopes": scopes}
        return {"rank": rank, "answered": False, **position, "last_seen": last_seen}

    def _publish(self, report: dict[str, Any]) -> None:
        path = self._diag.hang_report
        try:
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps(redact(report), indent=2) + "\n", encoding="utf-8")
            more = f"Every rank's stack is in {path}."
        except OSError as error:
            more = f"{path} could not be written: {error.strerror}."
        say(f"Error: {report['verdict']}\n{more}")
        self._channel.post("report", report)

    def _abort(self, verdict: str) -> None:
        log.error("%s", verdict)
        callback = threading.Thread(target=self.on_abort, args=(verdict,), daemon=True)
        callback.start()
        callback.join(_ABORT_SECONDS)
        self._channel.post(f"left{self._world.rank}", True)
        if self._report and self._report["ranks"][0]["answered"]:  # or torchrun would kill rank 0 during its on_abort
            _poll(lambda: self._channel.read("left0"), bool, _ABORT_SECONDS)
        os._exit(EXIT_HANG)

    def _dump_file(self, rank: int) -> Path:
        return self._logs / f".rank{rank}.stack"


def _poll(read: Callable[[], Any], is_done: Callable[[Any], bool], seconds: float) -> Any:
    deadline = time.monotonic() + seconds
    while not is_done(value := read()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS / 5)
    return value

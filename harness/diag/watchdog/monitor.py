"""Ends a job in which no rank makes progress, and says which rank is to blame.

The training thread only notes the time whenever a scope opens or closes. A side thread does the rest.
"""

import faulthandler
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from harness.diag.config import WatchdogConfig
from harness.diag.watchdog.analysis import judge
from harness.diag.watchdog.channel import StatusChannel
from harness.diag.watchdog.status import RankStatus, frozen_stack, phase_of, rank_status, source_line, training_stack
from harness.distributed.world import World
from harness.io.run_folder import RunFolder
from harness.trace import Listener, listening

EXIT_HANG = 3
log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_ANSWER_SECONDS = 3.0  # within which a healthy watchdog is heard from
_LAST_WORDS_SECONDS = 4.0
_BRISK_SCOPES = {"step", "forward", "observe"}  # "forward" is also each micro-batch of an evaluation
_COMPILING = ("/torch/_dynamo/convert_frame", "/torch/_inductor/compile_fx", "/torch/_inductor/codecache")
_UNBOUNDED = ("/huggingface_hub/", "/filelock/")  # a download, which times out by itself; another job's cache


class Watchdog(Listener):
    def __init__(self, config: WatchdogConfig, world: World, run: RunFolder, launch: str) -> None:
        """`launch` is the same on all ranks, and new for each attempt."""
        self._config, self._world, self._run = config, world, run
        self._channel = StatusChannel(world.store, run.logs / f"watchdog-{launch}")
        self._scopes: list[str] = []
        self._progressed, self._started_ns = time.monotonic(), time.time_ns()
        self._ending, self._undo = threading.Event(), ExitStack()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._broken = False
        self._report: dict[str, Any] | None = None
        self.step = 0  # the one that is running, or the last
        self.on_abort: Callable[[str], None] = lambda verdict: None  # called on a side thread, before the exit

    def __enter__(self) -> Self:
        (dump := self._dump_file(self._world.rank)).parent.mkdir(exist_ok=True)
        self._undo.callback(dump.unlink, missing_ok=True)
        self._dump = self._undo.enter_context(dump.open("w"))
        self._undo.callback(faulthandler.cancel_dump_traceback_later)
        self._undo.enter_context(listening(self))
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._ending.set()
        self._thread.join()
        self._undo.close()

    def enter(self, name: str) -> None:
        self.step += name == "step"
        self._scopes.append(name)
        self._progressed = time.monotonic()

    def exit(self, name: str) -> None:
        self._scopes.pop()
        self._progressed = time.monotonic()

    def progress(self, task: str, done: int, total: int) -> None:
        self._progressed = time.monotonic()

    def find_lost_rank(self) -> str | None:
        """For the training thread, when a collective has broken: the verdict, if a peer is dead or stuck."""
        self._broken = True
        self._thread.join()
        return self._report["verdict"] if self._report else None

    def _watch(self) -> None:
        last_pulse, pulse_seen = 0, time.monotonic()
        while not self._ending.wait(_POLL_SECONDS):
            # A timer in C, which fires only if this thread is kept from the interpreter for a whole timeout.
            faulthandler.dump_traceback_later(self._config.timeout + _POLL_SECONDS, file=self._dump)
            scopes, overdue = list(self._scopes), self._is_overdue()
            if (pulse := self._channel.pulse(alive=not overdue)) != last_pulse:
                last_pulse, pulse_seen = pulse, time.monotonic()
            self._channel.post(f"place{self._world.rank}", [self.step, scopes])
            # Outside a step, a peer that is only loading a large file may keep its watchdog silent for a while.
            grace = (
                _ANSWER_SECONDS if _BRISK_SCOPES.intersection(scopes) else max(_ANSWER_SECONDS, self._config.timeout)
            )
            if self._broken or (overdue and time.monotonic() - pulse_seen > grace):
                self._channel.post("inquiry", True)
            if self._channel.read("inquiry"):
                self._inquire()
                return
            # Nothing frees this rank from a device collective that a failed peer has left.
            is_held = scopes and time.monotonic() - self._progressed > _ANSWER_SECONDS
            if is_held and self._world.device.type != "cpu" and (failure := self._channel.failure()):
                self._leave(failure)

    def _is_overdue(self) -> bool:
        silence = time.monotonic() - self._progressed
        if silence < self._config.timeout:
            return False
        stack = "\n".join(training_stack())
        if any(library in stack for library in _UNBOUNDED):
            return False
        is_brisk = _BRISK_SCOPES.intersection(self._scopes) and not any(module in stack for module in _COMPILING)
        return bool(is_brisk) or silence > self._config.patience

    def _inquire(self) -> None:
        """Every rank testifies. The lowest that answers writes the report, and then all leave."""
        world, channel = self._world, self._channel
        own = rank_status(world.rank, self.step, [*self._scopes, *["wait"] * self._broken], self._started_ns)
        channel.post(f"rank{world.rank}", own)
        ranks = _await(lambda: [channel.read(f"rank{rank}") for rank in range(world.size)], all, _ANSWER_SECONDS)
        if any(ranks[: world.rank]):
            self._report = _await(lambda: channel.read("report"), bool, 2 * _ANSWER_SECONDS)
        if self._report is None:
            self._report = judge([said or self._absent(rank) for rank, said in enumerate(ranks)])
            self._publish(self._report)
        if not self._broken:  # otherwise the training thread is free, and ends the job in good order
            self._leave(self._report["verdict"])

    def _absent(self, rank: int) -> RankStatus:
        step, scopes = self._channel.read(f"place{rank}") or (0, list[str]())
        stack = frozen_stack(self._dump_file(rank))
        place = {"step": step, "phase": phase_of(scopes), "scopes": scopes, "line": source_line(stack)}
        return {"rank": rank, "answered": False, **place, "stack": stack}

    def _publish(self, report: dict[str, Any]) -> None:
        path = self._run.diag.hang_report
        try:
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
            more = f"Every rank's stack is in {path}."
        except OSError as error:
            more = f"{path} could not be written: {error.strerror}."
        print(f"Error: {report['verdict']}\n{more}", file=sys.stderr, flush=True)
        self._channel.post("report", report)

    def _leave(self, verdict: str) -> None:
        log.error("%s", verdict)
        speaker = threading.Thread(target=self.on_abort, args=(verdict,), daemon=True)
        speaker.start()
        speaker.join(_LAST_WORDS_SECONDS)
        self._channel.post(f"left{self._world.rank}", True)
        if self._report and self._report["ranks"][0]["answered"]:  # torchrun would end rank 0 in mid-sentence
            _await(lambda: self._channel.read("left0"), bool, _LAST_WORDS_SECONDS)
        os._exit(EXIT_HANG)

    def _dump_file(self, rank: int) -> Path:
        return self._run.logs / f".rank{rank}.stack"


def _await(read: Callable[[], Any], is_enough: Callable[[Any], bool], seconds: float) -> Any:
    deadline = time.monotonic() + seconds
    while not is_enough(value := read()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS / 5)
    return value

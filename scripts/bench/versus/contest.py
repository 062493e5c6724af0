"""Runs the sides of a comparison in alternation, and refuses to time sides whose results differ."""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch
from devices import most_ranks

from versus.stopwatch import Lap, Stopwatch, Turn

_PROCESSES = multiprocessing.get_context("forkserver")
_SECONDS_TO_END = 60
BF16_TOLERANCE = 5e-2
NO_FAST_PATHS = "train.fast_paths=false"


class ContestError(Exception):
    """A side failed or disagreed, so there is nothing to time."""


@dataclass(frozen=True)
class Side:
    name: str
    run: Callable[[Stopwatch, Path], None]  # also gets the folder that the sides share
    speed_target: float | None = None  # ours should be at least this many times as fast as this side
    memory_target: float | None = None  # and need at most this share of its memory
    has_results: bool = True


@dataclass(frozen=True)
class Contest:
    title: str
    sides: Sequence[Side]  # ours first
    rounds: int = 5
    tolerance: float = 1e-4  # of each result, relative to its norm
    weighs: bool = False
    needs_bf16: bool = False
    threads: int = 1
    device: str = "cpu"
    cores: int = 1  # to which every side on a CPU is held, with whatever threads and processes it starts
    prepare: Callable[[Path], None] | None = None  # fills the shared folder

    def against(self, text: str) -> "Contest":
        """Ours and the sides with `text` in their names. All sides are in memory at once, so fewer need less."""
        ours, *others = self.sides
        if not (chosen := [side for side in others if text in side.name]):
            raise ContestError(f"No side has {text!r} in its name: {'; '.join(side.name for side in others)}.")
        return replace(self, sides=[ours, *chosen])


@dataclass
class SideResult:
    side: Side
    seconds: list[float]
    difference: float = 0.0  # the largest from ours, in any result of any lap
    peak_mib: float | None = None


def hold(contest: Contest) -> list[SideResult]:
    if most_ranks(contest.device, contest.cores) < contest.cores:
        raise ContestError(f"It needs {contest.cores} {contest.device} devices.")
    _PROCESSES.set_forkserver_preload(["harness.verify.preload"])
    turns = [Turn.CHECK, *[Turn.TIME] * contest.rounds, *[Turn.WEIGH] * contest.weighs]
    standings = [SideResult(side, []) for side in contest.sides]
    with tempfile.TemporaryDirectory() as name, ExitStack() as running:
        if contest.prepare:
            contest.prepare(Path(name))
        take_turn = [running.enter_context(_entered(side, contest, Path(name), len(turns))) for side in contest.sides]
        for number, turn in enumerate(turns):
            order = range(len(standings))[:: -1 if number % 2 else 1]  # so that the machine's drift cancels
            laps = {place: take_turn[place](turn) for place in order}
            for place, standing in enumerate(standings):
                if standing.side.has_results:
                    standing.difference = max(standing.difference, _difference(laps[0], laps[place], turn))
                if not standing.difference <= contest.tolerance:
                    raise ContestError(f"{standing.side.name} differs from ours by {standing.difference:.1e}.")
                if turn is Turn.TIME:
                    standing.seconds.append(laps[place].seconds)
                if turn is Turn.WEIGH:
                    standing.peak_mib = laps[place].peak_mib
    return standings


def _difference(ours: Lap, theirs: Lap, turn: Turn) -> float:
    """Every result of theirs must be one of ours."""
    if turn is Turn.CHECK and not theirs.results:
        return np.inf
    gaps = [
        np.linalg.norm(value - ours.results[name]) / max(np.linalg.norm(value), 1e-12)
        for name, value in theirs.results.items()
    ]
    return float(np.nan_to_num(np.max(gaps, initial=0), nan=np.inf))


@contextmanager
def _entered(side: Side, contest: Contest, folder: Path, laps: int) -> Iterator[Callable[[Turn], Lap]]:
    judge, theirs = _PROCESSES.Pipe()
    log = folder / f"side{contest.sides.index(side)}.log"
    log.touch()  # a side may fail in its imports
    watch = Stopwatch(theirs, laps, torch.device(contest.device, None if contest.device == "cpu" else 0))
    process = _PROCESSES.Process(target=_compete, args=(side, contest, watch, folder, log))
    process.start()
    theirs.close()

    def take_turn(turn: Turn) -> Lap:
        with suppress(BrokenPipeError):  # it has died while waiting, which the answer will say
            judge.send(turn)
        return _answer(judge, side, log)

    try:
        _answer(judge, side, log)
        yield take_turn
        judge.send(Turn.END)
        process.join(_SECONDS_TO_END)
    finally:
        process.kill()
        process.join()


def _answer(judge: Connection, side: Side, log: Path) -> Lap:
    try:
        return judge.recv()
    except (EOFError, ConnectionResetError) as error:
        raise ContestError(
            f"{side.name} ended early, perhaps out of memory:\n{log.read_text(errors='replace')[-4000:]}"
        ) from error


def _compete(side: Side, contest: Contest, watch: Stopwatch, folder: Path, log: Path) -> None:
    with log.open("wb") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    if contest.device == "cpu":
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-contest.cores :])
    torch.set_num_threads(contest.threads)
    side.run(watch, folder)

"""`phases.log`: one line per phase and step, written between steps."""

from collections import deque
from pathlib import Path

from harness.diag.clock import StepClock, StepTiming
from harness.engine.observer import Observer, StepRecord

FORMAT_VERSION = 1


class PhaseLog(Observer):
    def __init__(self, path: Path, clock: StepClock, rank: int, stamp: str, autoload_line: str) -> None:
        self._path, self._clock, self._rank = path, clock, rank
        self._header = [f"[stamp] {stamp} version={FORMAT_VERSION}", autoload_line]
        self._pending: deque[tuple[int, StepTiming]] = deque()

    def __enter__(self) -> "PhaseLog":
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._path.open("w", encoding="utf-8")
        self._file.writelines(f"{' '.join(line.splitlines())}\n" for line in self._header)
        self._file.flush()
        return self

    def on_step(self, record: StepRecord) -> None:
        if record.step:
            self._pending.append((record.step, self._clock.last))
        self._write(wait=False)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._file:
            self._write(wait=error is None)  # after an error the device may never get there

    def _write(self, *, wait: bool) -> None:
        while self._pending and (wait or self._pending[0][1].ready):
            step, timing = self._pending.popleft()
            self._file.writelines(
                f"step phase={phase} start_ns={timing.start_ns(phase)} dur_ns={spent} rank={self._rank} step={step}\n"
                for phase, spent in timing.durations.items()
            )
        self._file.flush()

"""`phases.log`: one line per phase and step, written between steps."""

from collections import Counter, deque

from harness.diag.clock import StepClock, StepTiming
from harness.diag.diagnostic import Diagnostic, DiagnosticContext
from harness.diag.phases.read import FORMAT_VERSION
from harness.engine.observer import StepRecord

_STEPS_PER_MEAN = 10


class PhaseLog(Diagnostic):
    name = "The phase log"

    def __init__(self, context: DiagnosticContext, clock: StepClock, stamp: str, autoload_line: str) -> None:
        super().__init__(context)
        self._clock = clock
        self._header = [f"[stamp] {stamp} version={FORMAT_VERSION}", autoload_line]
        self._pending: deque[tuple[int, StepTiming]] = deque()
        self._spent: Counter[str] = Counter()  # ns per phase since the means were last logged
        self._counted = 0

    def start(self) -> None:
        self.context.folder.path.mkdir(parents=True, exist_ok=True)
        self._file = self.resources.enter_context(self.context.folder.phases.open("a", encoding="utf-8"))
        self._file.writelines(f"{' '.join(line.splitlines())}\n" for line in self._header)
        self._file.flush()

    def observe(self, record: StepRecord) -> None:
        if record.step > self.context.done:  # else an earlier launch trained it, and could not report it
            self._pending.append((record.step, self._clock.last))
        self._write(wait=False)
        if record.step % _STEPS_PER_MEAN == 0 and self._counted:
            record.numbers |= {f"time/phase/{phase}": ns / 1e9 / self._counted for phase, ns in self._spent.items()}
            self._spent, self._counted = Counter(), 0

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.guarded(lambda: self._write(wait=error is None))  # after an error, the events may never complete
        super().__exit__(kind, error, traceback)

    def why_no_output(self) -> str | None:
        return None if self.step else "no step was completed."

    def _write(self, *, wait: bool) -> None:
        while self._pending and (wait or self._pending[0][1].ready):
            step, timing = self._pending.popleft()
            if step not in self.context.traced and step > self.context.done + 1:
                self._spent.update(timing.durations)
                self._counted += 1
            keys = f"rank={self.context.world.rank} step={step}{' traced=1' if step in self.context.traced else ''}"
            starts = timing.starts
            lines = (
                f"step phase={name} start_ns={starts[name]} dur_ns={ns} {keys}\n"
                for name, ns in timing.durations.items()
            )
            self._file.write("".join(lines))
        self._file.flush()

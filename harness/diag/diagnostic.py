"""What every diagnostic keeps to: it never ends a run, hides its error, strands a peer, or stays silent."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

from harness.distributed.world import World
from harness.engine.observer import Observer, StepRecord
from harness.io.files import JsonLines
from harness.io.run_folder import DiagDir, RankDir
from harness.trace import Listener, listening

FORMAT_VERSION = 1
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DiagnosticContext:
    """The process group, output folder and step counts that a diagnostic needs."""

    world: World
    diag: DiagDir
    done: int = 0  # steps trained before this launch
    traced: frozenset[int] = frozenset()  # steps that a tracer slows down, which no timing statistic may use

    @property
    def folder(self) -> RankDir:
        return self.diag.rank(self.world.rank)


class Diagnostic(Observer):
    """Subclasses fill in the hooks. An error in one is reported by name, and only `finish` is called after it.

    Hooks hold no collective. The one exchange between ranks is made here, whether or not this rank's hooks work.
    """

    name = ""

    def __init__(self, context: DiagnosticContext) -> None:
        self.context = context
        self.step = context.done  # the last that was completed
        self.broken = False
        self.resources = ExitStack()  # released before `finish`

    def start(self) -> None:
        """Before the first step."""

    def observe(self, record: StepRecord) -> None:
        """After each training step."""

    def exchanges_after(self, step: int) -> bool:
        """It may depend on the config alone, so that all ranks agree."""
        return False

    def contribute(self) -> Any:
        """This rank's part of an exchange."""

    def receive(self, record: StepRecord, parts: list[Any]) -> None:
        """Every rank's part, in rank order. That of a rank whose diagnostic is broken is None."""

    def finish(self, error: BaseException | None) -> None:
        """Write what is left to write, however the run ended."""

    def why_nothing(self) -> str | None:
        """If it has produced nothing: the reason and the cure."""
        return None

    def __enter__(self) -> Self:
        self.attempt(self.start)
        return self

    def on_step(self, record: StepRecord) -> None:
        if not record.step:
            return
        self.step = record.step
        self.attempt(self.observe, record)
        if self.exchanges_after(record.step):
            parts = self.context.world.gather_all(self.attempt(self.contribute))
            self.attempt(self.receive, record, parts)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self.contained():
            self.resources.close()
        with self.contained():
            self.finish(error)
            if self.context.world.is_main and not self.broken and (reason := self.why_nothing()):
                self.warn(f"{self.name} was enabled but produced nothing: {reason}", idle=True)

    def attempt(self, hook: Callable[..., Any], *arguments: Any) -> Any:
        """The hook's result, or None if this diagnostic is broken."""
        try:
            return None if self.broken else hook(*arguments)
        except Exception as error:
            self._break_down(error)
            return None

    @contextmanager
    def contained(self) -> Iterator[None]:
        """For clean-up, which runs even if this diagnostic is broken."""
        try:
            yield
        except Exception as error:
            self._break_down(error)

    def warn(self, message: str, *, idle: bool = False) -> None:
        """In the terminal, the rank's log and `report.html`."""
        log.warning("%s", message)
        try:
            with closing(JsonLines(self.context.folder.problems, FORMAT_VERSION)) as problems:
                problems.write({"step": self.step, "diagnostic": self.name, "idle": idle, "message": message})
        except OSError as error:
            log.info("The report will not show that warning: %s", error)

    def _break_down(self, error: Exception) -> None:
        log.info("Where %s failed:", self.name, exc_info=error)
        if not self.broken:
            self.broken = True
            cause = f"{type(error).__name__}: {error}"
            self.warn(f"{self.name} failed on rank {self.context.world.rank} and is off from here on: {cause}")


class StepTracer(Diagnostic, Listener):
    """A diagnostic that wraps chosen steps in something costly."""

    key = ""  # of the config, which chooses the steps

    def __init__(self, context: DiagnosticContext, steps: list[int]) -> None:
        super().__init__(context)
        self.steps = steps
        self._depth = 0
        self._tracing = ExitStack()

    def tracing(self, step: int) -> AbstractContextManager[Any]:
        """Spans the step, and is left normally even if the step fails."""
        return nullcontext()

    def start(self) -> None:
        self.resources.enter_context(listening(self))
        self.resources.callback(self._tracing.close)  # a signal may strike between two listeners, and skip `exit`

    def enter(self, name: str) -> None:
        self._depth += 1
        if self._depth == 1 and name == "step" and self.step + 1 in self.steps:
            self.attempt(self._begin_tracing)

    def exit(self, name: str) -> None:
        self._depth -= 1
        if self._depth == 0:
            with self.contained():
                self._tracing.close()

    def missed(self) -> str:
        chosen = self.steps[0] if self.key.endswith("step") else f"[{','.join(map(str, self.steps))}]"
        span = f"steps {self.context.done + 1} to {self.step}" if self.step > self.context.done else "no step"
        return f"{self.key}={chosen}, but this launch completed {span}. Choose a step that it runs."

    def _begin_tracing(self) -> None:
        self.context.folder.path.mkdir(parents=True, exist_ok=True)
        self._tracing.enter_context(self.tracing(self.step + 1))

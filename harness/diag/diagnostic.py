"""Base classes of diagnostics. An error in one is logged and disables it, without ending the run or hanging a rank."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Self

from harness.distributed.world import World
from harness.engine.observer import Observer, StepRecord
from harness.errors import UserError
from harness.io.files import JsonLines, out_of_space
from harness.io.run_folder import DiagDir, RankDir
from harness.trace import Listener, listening

FORMAT_VERSION = 1
MAX_RANKS_WITH_CURVES = 32  # in the metrics; beyond it, only the maximum over ranks is logged
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DiagnosticContext:
    """The process group, output folder and step counts that a diagnostic needs."""

    world: World
    diag: DiagDir
    done: int = 0  # steps trained before this launch
    traced: set[int] = field(default_factory=set)  # steps that a tracer slows down, which no timing statistic may use

    @property
    def folder(self) -> RankDir:
        return self.diag.rank(self.world.rank)


class Diagnostic(Observer):
    """Subclasses override the hooks. After a hook raises, a warning is logged and only `finish` is still called.

    Hooks must not call collectives. `exchange` does the all-gather for them, even if this rank's hooks have failed.
    """

    name = ""

    def __init__(self, context: DiagnosticContext) -> None:
        self.context = context
        self.step = context.done  # the last completed step
        self.disabled = self._run_has_failed = False
        self.resources = ExitStack()  # released before `finish`

    def start(self) -> None:
        """Before the first step."""

    def observe(self, record: StepRecord) -> None:
        """After each training step."""

    def exchanges_after(self, step: int) -> bool:
        """Whether to all-gather after this step. All ranks must give the same answer."""
        return False

    def contribute(self) -> Any:
        """This rank's input to the all-gather."""

    def receive(self, record: StepRecord, parts: list[Any]) -> None:
        """Handle the all-gather's result, in rank order. A rank whose diagnostic is disabled sends None."""

    def finish(self, error: BaseException | None) -> None:
        """Write any remaining output. Called even if the run failed."""

    def why_no_output(self) -> str | None:
        """If this diagnostic wrote nothing, a message that says why and what to change."""
        return None

    def __enter__(self) -> Self:
        self.guarded(self.start)
        return self

    def on_step(self, record: StepRecord) -> None:
        if not record.step:
            return
        self.step = record.step
        self.guarded(self.observe, record)
        if self.exchanges_after(record.step):
            self.exchange(record)

    def exchange(self, record: StepRecord) -> None:
        parts = self.context.world.gather_all(self.guarded(self.contribute))
        self.guarded(self.receive, record, parts)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._run_has_failed = error is not None
        with self.catching_errors():
            self.resources.close()
        with self.catching_errors():
            self.finish(error)
            is_explained = error is not None and isinstance(error.__context__, UserError)  # by a message of its own
            if self.context.world.is_main and not (is_explained or self.disabled) and (reason := self.why_no_output()):
                self.warn(f"{self.name} was enabled but produced nothing: {reason}", idle=True)

    def guarded(self, hook: Callable[..., Any], *arguments: Any) -> Any:
        """Call `hook` and return its result. Returns None if it raises or this diagnostic is already disabled."""
        try:
            return None if self.disabled else hook(*arguments)
        except Exception as error:
            self._disable(error)
            return None

    @contextmanager
    def catching_errors(self) -> Iterator[None]:
        """Like `guarded`, for clean-up that must run even if this diagnostic is disabled."""
        try:
            yield
        except Exception as error:
            self._disable(error)

    def warn(self, message: str, *, idle: bool = False) -> None:
        """Warn in the terminal, the rank's log and `report.html`. `idle` marks a warning about missing output."""
        log.warning("%s", message)
        try:
            with closing(JsonLines(self.context.folder.problems, FORMAT_VERSION)) as problems:
                problems.write({"step": self.step, "diagnostic": self.name, "idle": idle, "message": message})
        except OSError as error:
            log.info("The report will not show that warning: %s", error)

    def _disable(self, error: Exception) -> None:
        log.info("%s failed with this traceback:", self.name, exc_info=error)
        if self._run_has_failed and out_of_space(error):
            return  # the run's own message names the full disk, and ends with the command that continues
        if not self.disabled:
            self.disabled = True
            cause = f"{type(error).__name__}: {error}"
            self.warn(f"{self.name} failed on rank {self.context.world.rank} and is now disabled: {cause}")


class StepTracer(Diagnostic, Listener):
    """A diagnostic that traces only the chosen steps, because tracing is slow."""

    key = ""  # the config key that chooses the steps

    def __init__(self, context: DiagnosticContext, steps: list[int]) -> None:
        super().__init__(context)
        self.steps = steps
        self._depth = 0
        self._tracing = ExitStack()

    def tracing(self, step: int) -> AbstractContextManager[Any]:
        """A context manager around the step. It exits without an exception even if the step fails."""
        return nullcontext()

    def start(self) -> None:
        steps, self.steps = self.steps, []
        self.add_steps(steps)

    def add_steps(self, steps: Sequence[int]) -> None:
        """Between steps. A tracer that has none costs the run nothing."""
        if steps and not self.steps:
            self.resources.enter_context(listening(self))
            self.resources.callback(self._tracing.close)  # a signal between two listeners' calls can skip `exit`
        self.steps = [*self.steps, *steps]

    def enter(self, name: str) -> None:
        self._depth += 1
        if self._depth == 1 and name == "step" and self.step + 1 in self.steps:
            self.guarded(self._begin_tracing)

    def exit(self, name: str) -> None:
        self._depth -= 1
        if self._depth == 0:
            with self.catching_errors():
                self._tracing.close()

    def why_not_traced(self) -> str | None:
        if self.step < min(self.steps, default=self.step + 1):
            return None  # the run's summary says that it was too short
        chosen = self.steps[0] if self.key.endswith("step") else f"[{','.join(map(str, self.steps))}]"
        span = f"steps {self.context.done + 1} to {self.step}" if self.step > self.context.done else "no step"
        return f"{self.key}={chosen}, but this launch completed {span}. Choose a step that it runs."

    def _begin_tracing(self) -> None:
        self.context.folder.path.mkdir(parents=True, exist_ok=True)
        self._tracing.enter_context(self.tracing(self.step + 1))

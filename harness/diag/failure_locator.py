"""Records the scope and module in which a step raised. It is nearly free until then, so it runs on every step."""

import re
import traceback
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from harness.diag.diagnostic import Diagnostic, DiagnosticContext
from harness.diag.scope_tracker import ModuleNames
from harness.engine.observer import StepRecord
from harness.trace import Listener, listening

_NOTE = "Raised in "
_ADVICE = "Lower loader.micro_batch_size, or try parallel=fsdp."
_OUT_OF_MEMORY = re.compile(r"out of memory|can(no|')t allocate memory|not enough memory|bad_alloc", re.IGNORECASE)


class FailureLocator(Diagnostic, Listener):
    name = "The failure locator"

    def __init__(self, context: DiagnosticContext, root: nn.Module) -> None:
        super().__init__(context)
        self.failure: dict[str, Any] | None = None
        self.current_step = context.done  # the step that is running, or that ran last
        self.open_scopes: list[str] = []
        self.explain_out_of_memory: Callable[[dict[str, Any]], str] = lambda _: _ADVICE
        self._root = root

    def start(self) -> None:
        self.resources.enter_context(listening(self))

    def observe(self, record: StepRecord) -> None:
        self.failure = None  # the step completed, so any error in it was caught

    def enter(self, name: str) -> None:
        self.current_step += name == "step" and not self.open_scopes
        self.open_scopes.append(name)

    def exit(self, name: str) -> None:
        self.open_scopes.pop()

    def failing(self, error: BaseException) -> None:
        self.guarded(lambda: self.record_failure(error, self.open_scopes + self._modules_in(error)))

    def record_failure(self, error: BaseException, scope: list[str]) -> None:
        """Record where `error` was raised. Only the first call for an error counts, as it has the innermost scope."""
        if any(note.startswith(_NOTE) for note in getattr(error, "__notes__", ())):
            return
        error.add_note(f"{_NOTE}{' > '.join(scope)}")
        is_oom = isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)) is not None
        self.failure = {
            "step": self.current_step,
            "scope": scope,
            "error": type(error).__name__,
            "out_of_memory": is_oom,
        }

    def finish(self, error: BaseException | None) -> None:
        if error is not None and self.failure and self.failure["out_of_memory"]:
            self.warn(
                f"Rank {self.context.world.rank} ran out of memory at step {self.failure['step']}, in "
                f"{' > '.join(self.failure['scope'])}.\n{self.explain_out_of_memory(self.failure)}"
            )

    def _modules_in(self, error: BaseException) -> list[str]:
        instances = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
        modules = [each for each in instances if isinstance(each, nn.Module)]
        name_of = ModuleNames(self._root)
        return list(dict.fromkeys(name_of(each) for each in modules if not isinstance(each, DistributedDataParallel)))

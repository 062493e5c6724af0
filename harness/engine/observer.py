"""How diagnostics and reports watch a run without the loop knowing them."""

from dataclasses import dataclass, field
from typing import Self

from harness.engine.findings import Findings


@dataclass
class StepRecord(Findings):
    """What one step did. Step 0 holds only the evaluation of the untrained model."""

    step: int = 0
    epoch: int = 0
    indices: list[int] = field(default_factory=list)  # of the examples, over all ranks
    work: float = 0.0  # this rank's, in the loss's own unit


class Observer:
    """A context manager that spans the run, so `__exit__` also runs after an exception or a signal."""

    def __enter__(self) -> Self:
        return self

    def on_step(self, record: StepRecord) -> None:
        """Observers are called in order, and each may add findings to `record` for those after it."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """`error` is None when the run finished."""

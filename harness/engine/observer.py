"""How the loop calls out between steps: to observers, and to the control that saves or stops it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from harness.errors import UserError

TableRows = list[dict[str, Any]]  # rows with the same keys


@dataclass
class Findings:
    numbers: dict[str, float] = field(default_factory=dict)
    tables: dict[str, TableRows] = field(default_factory=dict)
    pictures: dict[str, NDArray[np.uint8]] = field(default_factory=dict)  # each [height, width, 3]
    pages: dict[str, Path] = field(default_factory=dict)  # self-contained HTML files, for W&B
    notes: list[str] = field(default_factory=list)  # for the console
    alerts: list[str] = field(default_factory=list)  # for the console and W&B; the first line is the title

    def include(self, other: "Findings", prefix: str) -> None:
        self.numbers |= {prefix + name: value for name, value in other.numbers.items()}
        self.tables |= {prefix + name: table for name, table in other.tables.items()}
        self.pictures |= {prefix + name: picture for name, picture in other.pictures.items()}
        self.pages |= {prefix + name: page for name, page in other.pages.items()}
        self.notes += other.notes
        self.alerts += other.alerts


class Requests(NamedTuple):
    """Flags that only some ranks may have set. They are reduced with the step's metrics, and one rank's is enough."""

    stop: bool = False
    save: bool = False
    evaluate: bool = False
    trace: bool = False


NO_REQUESTS = Requests()


@dataclass
class StepRecord(Findings):
    """What one step did. Step 0 holds only the evaluation of the untrained model."""

    step: int = 0
    epoch: int = 0
    indices: list[int] = field(default_factory=list)  # of the examples, over all ranks
    work: float = 0.0  # this rank's, in the loss's own unit
    dealt: float = 1.0  # the length of this rank's examples, over the mean rank's
    load_seconds: float = 0.0  # that this rank's loader spent on them
    requests: Requests = NO_REQUESTS  # an observer that changes them must do so on every rank


class Observer:
    """A context manager that spans the run, so `__exit__` also runs after an exception or a signal."""

    def __enter__(self) -> Self:
        return self

    def on_step(self, record: StepRecord) -> None:
        """Observers are called in order, and each may add findings to `record` for those after it."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """`error` is None when the run finished."""


@dataclass
class Counters:
    """With the weights and the optimiser, all the state of a run: the plan and the schedules follow from `step`."""

    step: int = 0
    empty_steps: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0


class Control:
    """The base class never saves or stops."""

    def requests(self) -> Requests:
        return NO_REQUESTS

    def save_or_stop(self, record: StepRecord) -> bool:
        """Called on every rank, with the same `record.requests`, once a step has been recorded. True to stop."""
        return False

    def export_failed(self, record: StepRecord, cause: str) -> NoReturn:
        """Called on every rank, with the last step's record, which the observers have not seen."""
        raise UserError(cause)

"""The hook through which checkpointing saves or stops the loop between steps."""

from dataclasses import dataclass
from typing import NamedTuple

from harness.engine.observer import StepRecord


class Requests(NamedTuple):
    """Flags that only some ranks may have set. They are reduced with the step's metrics, and one rank's is enough."""

    stop: bool = False
    save: bool = False


NO_REQUESTS = Requests()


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

    def save_or_stop(self, record: StepRecord, requests: Requests) -> bool:
        """Called on every rank, with the same requests, once a step has been recorded. True to stop."""
        return False

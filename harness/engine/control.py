"""What the loop asks between steps: whether to save, and whether to go on."""

from dataclasses import dataclass
from typing import NamedTuple

from harness.engine.observer import StepRecord


class Votes(NamedTuple):
    """Wishes that only some ranks may have. They ride on the step's metrics, and one rank's is enough."""

    stop: bool = False
    save: bool = False


NO_VOTES = Votes()


@dataclass
class Counters:
    """With the weights and the optimiser, all the state of a run: the plan and the schedules follow from `step`."""

    step: int = 0
    empty_steps: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0


class Control:
    """This one neither saves nor stops."""

    def votes(self) -> Votes:
        return NO_VOTES

    def save_or_stop(self, record: StepRecord, votes: Votes) -> bool:
        """Called on every rank, with the same votes, once a step has been recorded. True to stop."""
        return False

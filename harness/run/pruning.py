"""Stops a search's trial at an evaluation where it lags behind the earlier trials. Imports no torch."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from harness.engine.observer import Observer, StepRecord

if TYPE_CHECKING:
    from harness.distributed.world import World


class Cutoffs(NamedTuple):
    """They are fixed when the trial starts, so whether it is pruned does not depend on timing."""

    metric: str
    higher_is_better: bool
    by_step: dict[int, float]  # the worst value with which it goes on

    def verdict(self, step: int, numbers: Mapping[str, Any]) -> str | None:
        """Why the trial ends at this step, if it does."""
        if step not in self.by_step or self.metric not in numbers:
            return None
        value, cutoff = numbers[self.metric], self.by_step[step]
        value = float("nan") if value is None else value
        if value >= cutoff if self.higher_is_better else value <= cutoff:
            return None
        return f"{self.metric} was {value:.4g} at step {step}, where earlier trials set the cutoff at {cutoff:.4g}"


class Pruner(Observer):
    """Rank 0 decides, and all ranks stop. `recorded` is the last row of a trial that resumes."""

    def __init__(self, cutoffs: Cutoffs, world: "World", recorded: Mapping[str, Any]) -> None:
        self._cutoffs, self._world = cutoffs, world
        # It may have been killed between its last save and recording that it was pruned.
        self.reason = world.announce(cutoffs.verdict(recorded.get("step", 0), recorded))

    def on_step(self, record: StepRecord) -> None:
        if not self.reason and record.step in self._cutoffs.by_step:
            self.reason = self._world.announce(self._cutoffs.verdict(record.step, record.numbers))
        if self.reason:
            record.requests = record.requests._replace(stop=True)

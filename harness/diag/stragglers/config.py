from dataclasses import dataclass
from typing import Annotated

from harness.schema import Count, PositiveInt, Range, Share

LEVEL_OF_SECTIONS = 2


@dataclass(frozen=True)
class ScoreThresholds:
    """A score below its threshold is flagged."""

    device_relative: Share = 0.75
    device_individual: Share = 0.75
    section_relative: Share = 0.75
    section_individual: Share = 0.75


@dataclass(frozen=True)
class StragglerConfig:
    """The defaults serve a user's own loop; a run takes conf/diag/basic.yaml's."""

    enabled: bool = True
    level: Annotated[int, Range(at_least=0, at_most=LEVEL_OF_SECTIONS)] = LEVEL_OF_SECTIONS
    interval: PositiveInt = 50
    warmup: Count = 3
    threshold: Annotated[float, Range(above=0, below=1)] = 0.1
    scores: ScoreThresholds = ScoreThresholds()

    @property
    def active(self) -> bool:
        return self.enabled and self.level > 0

    @property
    def times_sections(self) -> bool:
        return self.enabled and self.level == LEVEL_OF_SECTIONS

from dataclasses import dataclass
from typing import Annotated

from harness.schema import Count, Positive, PositiveInt, Range


@dataclass(frozen=True)
class StragglerConfig:
    enabled: bool
    interval: PositiveInt
    warmup: Count
    threshold: Annotated[float, Range(above=0, below=1)]


@dataclass(frozen=True)
class Switch:
    enabled: bool


@dataclass(frozen=True)
class DiagConfig:
    straggler: StragglerConfig
    phases: Switch
    indices: Switch
    peak_tflops: Positive | None

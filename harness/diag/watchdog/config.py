from dataclasses import dataclass
from typing import Annotated

from harness.schema import Positive, Range


@dataclass(frozen=True)
class WatchdogConfig:
    enabled: bool
    timeout: Positive
    patience: Annotated[float, Range(at_least=1)]

from dataclasses import dataclass

from harness.schema import Positive


@dataclass(frozen=True)
class WatchdogConfig:
    enabled: bool
    timeout: Positive
    patience: Positive

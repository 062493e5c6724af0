from dataclasses import dataclass
from typing import Literal

from harness.errors import UserError
from harness.schema import Count, Positive, PositiveInt

_DEFAULT_SIZES = {"device": 0.1, "data": 0.1, "gc": 0.1, "work": 1.5, "nan": 1.0}


@dataclass(frozen=True)
class FaultConfig:
    kind: Literal["device", "data", "gc", "work", "hang", "crash", "kill", "nan"] | None
    rank: Count
    step: PositiveInt
    size: Positive | None

    def __post_init__(self) -> None:
        if self.size is not None and self.kind == "nan" and not self.size.is_integer():
            raise UserError(f"diag.fault.size={self.size} counts steps for a nan drill. Give a whole number.")

    @property
    def amount(self) -> float:
        return self.size or _DEFAULT_SIZES[str(self.kind)]

    def check_run(self, ranks: int, steps: int) -> None:
        if self.kind is None:
            return
        if self.rank >= ranks:
            raise UserError(f"diag.fault.rank={self.rank} is not in this run. Name a rank from 0 to {ranks - 1}.")
        if self.step > steps:
            raise UserError(f"diag.fault.step={self.step} lies past the run's end. Name a step up to {steps}.")
        if self.kind == "work" and ranks == 1:
            raise UserError("diag.fault.kind=work takes examples from other ranks. Launch two ranks or more.")

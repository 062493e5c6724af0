"""Types for config keys."""

from dataclasses import Field
from typing import Annotated, Any

from annotated_types import Interval

Count = Annotated[int, Interval(ge=0)]
PositiveInt = Annotated[int, Interval(ge=1)]
NonNegative = Annotated[float, Interval(ge=0)]
Positive = Annotated[float, Interval(gt=0)]
Fraction = Annotated[float, Interval(ge=0, lt=1)]
UnitInterval = Annotated[float, Interval(ge=0, le=1)]
PositiveFraction = Annotated[float, Interval(gt=0, le=1)]
Paths = Annotated[str | list[str], "one or several"]


def as_list(paths: Paths | None) -> list[str]:
    return [paths] if isinstance(paths, str) else paths or []


def default_of(setting: Field[Any]) -> Any:
    """`MISSING` if it has none."""
    return setting.default_factory() if callable(setting.default_factory) else setting.default

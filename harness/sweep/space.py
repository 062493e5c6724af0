"""Hydra's `interval`, `range` and `choice` as Optuna's distributions."""

from typing import Any

from hydra.core.override_parser.types import IntervalSweep, RangeSweep
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from harness.config.command import SweptKey
from harness.errors import UserError
from harness.io.sweep_folder import key_and_value
from harness.redaction import redact

_DIGITS = 3  # of a value drawn from an interval, over its width; more would only lengthen the jobs' names


def distribution(key: SweptKey) -> BaseDistribution:
    sweep: Any = key.override.value()
    line, tags = key.override.input_line, set[str](getattr(sweep, "tags", ()))
    is_number = isinstance(sweep, IntervalSweep | RangeSweep)
    if unknown := tags - ({"log"} if is_number else set()):
        raise UserError(f"{line} has the tag {min(unknown)}. The only tag is log, for an interval or a range.")
    if redact(line) != line:
        raise UserError(f"{key.name} holds a secret, which the study would record. Give it one value.")
    try:
        if is_number:
            values: list[Any] = sorted(sweep.range()) if isinstance(sweep, RangeSweep) else [sweep.start, sweep.end]
            kind: Any = IntDistribution if isinstance(values[0], int) else FloatDistribution
            step = {"step": abs(sweep.step)} if isinstance(sweep, RangeSweep) else {}
            return kind(values[0], values[-1], log="log" in tags, **step)
    except ValueError as error:
        raise UserError(f"Optuna cannot draw from {line}: {error}") from error
    return CategoricalDistribution([key_and_value(each)[1] for each in key.choices()])


def rounded(value: Any, among: BaseDistribution) -> Any:
    if not isinstance(among, FloatDistribution):
        return value
    if among.step:
        return float(f"{value:.12g}")  # not 0.30000000000000004
    scale = min(abs(value), among.high - among.low) if among.log else among.high - among.low
    places = _DIGITS - int(f"{scale:e}".partition("e")[2]) - among.log
    return min(max(round(value, places), among.low), among.high)

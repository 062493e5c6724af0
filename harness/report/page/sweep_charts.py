"""The charts of a sweep's page: its quality against each swept key, and its jobs' curves together."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from harness.io.sweep_folder import SweepFolder
from harness.report.page.charts import Axis, Chart, line_chart
from harness.report.page.render import number, short
from harness.report.page.run_data import Problems, read_curves
from harness.report.ranking import Row

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 360, 200, 60, 14, 8, 22
_STRIP = 16  # pixels under the plot, for the jobs without a value
_LOG_RATIO = 20  # values further apart than this get a logarithmic axis
_TICK_PIXELS = 48  # that a label needs
_NAMED_CURVES, _MAX_CURVES = 7, 60


class Dot(NamedTuple):
    x: float
    y: float
    colour: str
    label: str
    has_value: bool


@dataclass(frozen=True)
class Scatter:
    title: str
    y: Axis
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    dots: list[Dot]
    strip: float | None  # the height of the jobs without a value
    width: int = _WIDTH
    height: int = _HEIGHT
    left: int = _LEFT
    right: int = _WIDTH - _RIGHT


def against_each_key(metric: str, jobs: Sequence[Row], best: Sequence[int]) -> Iterator[Scatter]:
    """`best` are the numbers of the best setting's jobs."""
    for key in dict.fromkeys(key for job in jobs for key in job["values"]):
        own = [job for job in jobs if key in job["values"]]
        values = [job["value"] for job in own if job["value"] is not None]
        if len({job["values"][key] for job in own}) < 2 or not values:
            continue
        strip = _HEIGHT - _BOTTOM - 4 if len(values) < len(own) else None
        margin = 0.08 * (max(values) - min(values)) or 0.05 * abs(values[0]) or 1.0
        y = Axis(min(values) - margin, max(values) + margin, _HEIGHT - _BOTTOM - _STRIP * bool(strip), _TOP)
        places, ticks = _horizontal([job["values"][key] for job in own])
        dots = [_dot(job, x, y, strip, best) for job, x in zip(own, places, strict=True)]
        on_top = sorted(dots, key=lambda dot: dot.colour == "c0")
        yield Scatter(f"{metric} against {key}", y, ticks, y.ticks(short), on_top, strip)


def curves(folder: SweepFolder, names: Sequence[str], jobs: Sequence[Row], problems: Problems) -> Iterator[Chart]:
    """The first of `jobs` get a colour and a place in the legend, and the others are grey."""
    shown = jobs[:_MAX_CURVES]
    read = [(job, read_curves(folder.job(job["folder"]), problems, set(names))) for job in shown]
    colours = {_label(job): f"c{place}" for place, job in enumerate(shown[:_NAMED_CURVES]) if job["value"] is not None}
    for name in names:
        if chart := line_chart(name, {_label(job): own[name] for job, own in read if name in own}, max_points=120):
            named = [replace(line, colour=colours[line.label]) for line in chart.lines if line.label in colours]
            others = (line for line in chart.lines if line.label not in colours)
            yield replace(chart, lines=named, others=[line.path for line in others])


def is_logarithmic(values: Iterable[str]) -> bool:
    numbers = list(map(_as_number, values))
    return all(each > 0 for each in numbers) and max(numbers) > _LOG_RATIO * min(numbers)


def _label(job: Row) -> str:
    return f"{job['name']} (job {job['job']})"


def _dot(job: Row, x: float, y: Axis, strip: float | None, best: Sequence[int]) -> Dot:
    if job["value"] is None:
        colour = "bad" if job["status"] in ("failed", "killed") else "c7"
        return Dot(x, strip or 0, colour, f"{_label(job)}: {job['status']}", has_value=False)
    colour = "c0" if job["job"] in best else "c7"  # the best has its colour in the table
    return Dot(x, float(y(job["value"])), colour, f"{_label(job)}: {number(job['value'])}", has_value=True)


def _horizontal(texts: Sequence[str]) -> tuple[list[float], list[tuple[float, str]]]:
    """Each value's place, and the axis's ticks."""
    numbers = [_as_number(text) for text in texts]
    if not all(map(math.isfinite, numbers)) or min(numbers) == max(numbers):
        names = list(dict.fromkeys(texts))
        axis, room = Axis(-0.5, len(names) - 0.5, _LEFT, _WIDTH - _RIGHT), max(4, 52 // len(names))
        labels = (name if len(name) <= room else f"\N{HORIZONTAL ELLIPSIS}{name[1 - room :]}" for name in names)
        ticks = [(float(axis(place)), label) for place, label in enumerate(labels)]
        return [float(axis(names.index(text))) for text in texts], ticks
    is_log = is_logarithmic(texts)
    scaled = list(map(math.log10, numbers)) if is_log else numbers
    margin = 0.06 * (max(scaled) - min(scaled))
    axis = Axis(min(scaled) - margin, max(scaled) + margin, _LEFT, _WIDTH - _RIGHT)
    ticks = sorted({(float(axis(at)), f"{value:.3g}") for value, at in zip(numbers, scaled, strict=True)})
    if any(right - left < _TICK_PIXELS for (left, _), (right, _) in pairwise(ticks)):
        ticks = axis.ticks((lambda power: f"{10.0**power:g}") if is_log else "{:.3g}".format, integers=is_log)
    return [float(axis(each)) for each in scaled], ticks


def _as_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan

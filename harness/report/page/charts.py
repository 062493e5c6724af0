"""Groups metrics into SVG line charts. A long series is binned, and drawn as its means with a min-max band."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.errors import format_bytes
from harness.report.page.render import duration, number, rank_colour, short

Values = NDArray[np.float64]

_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 14, 8, 22  # margins, in pixels
_MAX_POINTS = 240
_MAX_DOTS = 30
_MAX_RANKS = 8  # in one chart, which is as many as have a colour of their own
_UNITS = {  # by a pattern in the metric's name
    r"^time/": "s",
    r"_ms(/|$)": "ms",
    r"_bytes(/|$)": "bytes",
    r"^bottleneck|_share$|/mfu$": "%",
    r"_per_second$": "/s",
    r"/tflops_": "TFLOP/s",
}
_FORMATS: dict[str, Callable[[float], str]] = {
    "s": lambda value: duration(value) if value else "0",
    "ms": lambda value: duration(value / 1000) if value else "0",
    "bytes": lambda value: format_bytes(value).replace(".0 ", " ") if value else "0",
    "%": lambda value: f"{100 * value:.3g}%",
    "/s": lambda value: f"{short(value)}/s",
    "TFLOP/s": lambda value: f"{short(1e3 * value)} GF/s" if value < 1 else f"{short(value)} TF/s",
}


class Curve(NamedTuple):
    x: Values
    y: Values


Metrics = dict[str, Curve]


@dataclass(frozen=True)
class Line:
    label: str
    colour: str  # a class of the style sheet
    path: str  # SVG points
    band: str
    dots: list[tuple[float, float]]
    readings: list[tuple[float, str, str]]  # for the hover tooltip: x in pixels, formatted x, formatted y


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    start: float  # pixels
    end: float

    def __call__(self, values: Values | float) -> Values:
        share = (np.asarray(values) - self.low) / (self.high - self.low)
        return np.round(self.start + share * (self.end - self.start), 1)

    def ticks(self, formatter: Callable[[float], str], *, integers: bool = False) -> list[tuple[float, str]]:
        rough = (self.high - self.low) / 6
        power = 10 ** math.floor(math.log10(rough))
        gap = max(next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough), integers)
        multiples = range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)
        return [(float(self(multiple * gap)), formatter(multiple * gap)) for multiple in multiples]


@dataclass(frozen=True)
class Chart:
    title: str
    width: int
    height: int
    x: Axis
    y: Axis
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[Line]
    x_unit: str
    others: Sequence[str] = ()  # SVG points of further curves, which are drawn in grey and not named


def line_chart(
    title: str,
    curves: Mapping[str, Curve],
    *,
    width: int = 360,
    height: int = 190,
    from_zero: bool = False,
    unit: str | None = None,  # a key of `_FORMATS`; by default, that of the metric that `title` names
    x_unit: str = "step",
    max_points: int = _MAX_POINTS,
) -> Chart | None:
    """None if there is no finite value to draw."""
    finite = {label: Curve(x[np.isfinite(y)], y[np.isfinite(y)]) for label, (x, y) in curves.items()}
    finite = {label: curve for label, curve in finite.items() if len(curve.x)}
    if not finite:
        return None
    xs, ys = (np.concatenate(values) for values in zip(*finite.values(), strict=True))
    x = Axis(xs.min(), max(xs.max(), xs.min() + 1), _LEFT, width - _RIGHT)
    low, high = min(ys.min(), 0) if from_zero else ys.min(), ys.max()
    margin = max(0.06 * (high - low), 0.005 * abs(high)) or 1.0
    y = Axis(low if low == 0 else low - margin, high + margin, height - _BOTTOM, _TOP)
    formatter = _FORMATS.get(unit or next((_UNITS[each] for each in _UNITS if re.search(each, title)), ""))
    lines = [
        _line(label, rank_colour(label) or f"c{place % 8}", curve, x, y, formatter or number, max_points)
        for place, (label, curve) in enumerate(finite.items())
    ]
    return Chart(title, width, height, x, y, x.ticks(short, integers=True), y.ticks(formatter or short), lines, x_unit)


def _line(
    label: str, colour: str, curve: Curve, x: Axis, y: Axis, formatter: Callable[[float], str], max_points: int
) -> Line:
    starts = np.unique(np.linspace(0, len(curve.x), max_points, endpoint=False).astype(int))
    counts = np.diff(starts, append=len(curve.x))
    at, mean = (np.add.reduceat(values, starts) / counts for values in curve)
    band = ""
    if len(starts) < len(curve.x):
        lows, highs = np.minimum.reduceat(curve.y, starts), np.maximum.reduceat(curve.y, starts)
        band = f"{_points(x(at), y(highs))} {_points(x(at)[::-1], y(lows)[::-1])}"
    dots = list(zip(x(at).tolist(), y(mean).tolist(), strict=True)) if len(at) <= _MAX_DOTS else []
    readings = [
        (float(x(step)), f"{step:,.0f}", formatter(value)) for step, value in zip(at, mean.tolist(), strict=True)
    ]
    return Line(label, colour, _points(x(at), y(mean)), band, dots, readings)


def _points(xs: Values, ys: Values) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in zip(xs.tolist(), ys.tolist(), strict=True))


_BY_POSITION = re.compile(r"(.+)_(\d+)")  # a vector metric, such as ce_position_3
_MAX_ENTRIES = 32  # of a vector that is shown in full; a model may have hundreds of experts
_SHOWN_ELSEWHERE = ("train/empty_steps", "train/skipped_steps", "eval/examples")
_FIRST = ("train/grad_norm", "train/lr")
RATES = ("throughput/tokens_per_second", "throughput/examples_per_second")


def leading(metrics: Metrics, quality: str | None) -> list[Chart]:
    """The loss, the loss's own quality metric, and the speed."""
    candidates = (quality or "eval/loss", "train/grad_norm")  # some are measured only at the end
    second = next((name for name in candidates if name != "eval/loss" and _is_curve(metrics, name)), "")
    rate = next((name for name in RATES if name in metrics), "")
    return [chart for name in ("train/loss", second, rate) if (chart := _train_and_eval_chart(metrics, name))]


def section(metrics: Metrics, *prefixes: str) -> list[Chart]:
    """A chart for each metric with several values, and one for each vector metric."""
    metrics = _with_long_vectors_summarised(metrics)
    names = [name for name in metrics if name.startswith(prefixes) and name not in _SHOWN_ELSEWHERE]
    charts: dict[str, dict[str, Curve]] = {}
    for name in sorted(names, key=lambda name: name not in _FIRST):
        if _is_curve(metrics, name) and not _is_bound(metrics, name):
            title, label = _chart_and_label(metrics, name)
            charts.setdefault(title, {})[label] = metrics[name]
    for title, curves in charts.items():
        if title.startswith("ranks/"):  # each rank, or of many the highest value
            each = {label: curve for label, curve in curves.items() if label != "max"}
            charts[title] = each if 0 < len(each) <= _MAX_RANKS else {"highest": curves["max"]}
    return [chart for title, curves in charts.items() if (chart := line_chart(title, curves))]


def evaluation_rows(metrics: Metrics) -> list[dict[str, str | float | None]]:
    metrics = _with_long_vectors_summarised(metrics)
    names = sorted(metrics, key=lambda name: _BY_POSITION.fullmatch(name) is not None)
    held_out = {name: metrics[name] for name in names if name.startswith("eval/")}
    return [
        {
            "metric": name.removeprefix("eval/"),
            "untrained": float(values[0]) if steps[0] == 0 else np.nan,
            "latest": float(values[-1]),
            "at step": int(steps[-1]),
        }
        for name, (steps, values) in held_out.items()
    ]


def _with_long_vectors_summarised(metrics: Metrics) -> Metrics:
    suffix, result = f"_{_MAX_ENTRIES + 1}", dict(metrics)
    for vector in (name.removesuffix(suffix) for name in metrics if name.endswith(suffix)):
        names = [name for name in metrics if (match := _BY_POSITION.fullmatch(name)) and match[1] == vector]
        steps = metrics[names[0]].x
        if len(names) > _MAX_ENTRIES and all(np.array_equal(metrics[name].x, steps) for name in names):
            values = np.stack([result.pop(name).y for name in names])
            for label, summary in {"highest": np.max, "median": np.median, "lowest": np.min}.items():
                result[f"{vector}: {label}"] = Curve(steps, summary(values, axis=0))  # type: ignore[operator]
    return result


def _is_bound(metrics: Metrics, name: str) -> bool:
    """An end of another metric's interval."""
    return name.endswith(("_low", "_high")) and name.rpartition("_")[0] in metrics


def _chart_and_label(metrics: Metrics, name: str) -> tuple[str, str]:
    if ": " in name:
        return name.partition(": ")[::2]
    if name.startswith("ranks/"):
        title, _, rank = name.rpartition("/")
        return title, rank.replace("rank", "rank ")
    if name.startswith("bottleneck/"):
        return "bottleneck: the share of each in a step", name.rpartition("/")[2]
    if name.startswith("time/phase/"):
        return "time/phase, on rank 0", name.rpartition("/")[2]
    if name.count("/") == 2 and name.startswith(("train/", "eval/")):  # of a mixture's source, or an evaluation set
        kind, data, metric = name.split("/")
        return f"{kind}/{metric}, by {'source' if kind == 'train' else 'set'}", data
    vector = _BY_POSITION.fullmatch(name)
    return (vector[1], vector[2]) if vector and f"{vector[1]}_2" in metrics else (name, name)


def _train_and_eval_chart(metrics: Metrics, name: str) -> Chart | None:
    kind, _, bare = name.partition("/")
    if kind not in ("train", "eval"):
        return line_chart(bare.replace("_", " "), {bare: metrics[name]}, unit="/s", from_zero=True) if name else None
    names = {"training": f"train/{bare}", "held out": f"eval/{bare}"}
    names |= {f"95% {end}": f"eval/{bare}_{end}" for end in ("low", "high")}
    curves = {label: metrics[each] for label, each in names.items() if each in metrics}
    return line_chart(bare.replace("_", " "), curves)


def _is_curve(metrics: Metrics, name: str) -> bool:
    """A metric with only two values (before and after) is shown in a table instead."""
    return name in metrics and len(metrics[name].x) > 2

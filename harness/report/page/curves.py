"""Which metrics share a chart."""

import re
from collections.abc import Iterable

import numpy as np

from harness.report.page.charts import Chart, Curve, line_chart
from harness.report.page.run_data import Metrics

_BY_POSITION = re.compile(r"(.+)_(\d+)")  # a vector metric, such as ce_position_3
_SHOWN_ELSEWHERE = ("train/empty_steps", "train/skipped_steps", "eval/examples")
_FIRST = ("train/grad_norm", "train/lr")


def leading(metrics: Metrics, quality: str | None) -> list[Chart]:
    """The loss, the loss's own quality metric, and the speed."""
    candidates = (quality or "eval/loss", "train/grad_norm")  # some are measured only at the end
    second = next((name for name in candidates if name != "eval/loss" and _is_curve(metrics, name)), "")
    rate = next((name for name in rates() if name in metrics), "")
    return _drawn(_with_partner(metrics, name) for name in ("train/loss", second, rate))


def rates() -> list[str]:
    return [f"throughput/{unit}_per_second" for unit in ("tokens", "examples")]


def section(metrics: Metrics, *prefixes: str) -> list[Chart]:
    """A chart for each metric with several values, and one for each vector metric."""
    names = [name for name in metrics if name.startswith(prefixes) and name not in _SHOWN_ELSEWHERE]
    charts: dict[str, dict[str, Curve]] = {}
    for name in sorted(names, key=lambda name: name not in _FIRST):
        if _is_curve(metrics, name):
            title, label = _chart_and_label(metrics, name)
            charts.setdefault(title, {})[label] = metrics[name]
    return _drawn(line_chart(title, curves) for title, curves in charts.items())


def evaluation_rows(metrics: Metrics) -> list[dict[str, str | float | None]]:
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


def _chart_and_label(metrics: Metrics, name: str) -> tuple[str, str]:
    if name.startswith("time/phase/"):
        return "time/phase, on rank 0", name.rpartition("/")[2]
    vector = _BY_POSITION.fullmatch(name)
    return (vector[1], vector[2]) if vector and f"{vector[1]}_2" in metrics else (name, name)


def _with_partner(metrics: Metrics, name: str) -> Chart | None:
    kind, _, bare = name.partition("/")
    if kind not in ("train", "eval"):
        return line_chart(bare.replace("_", " "), {bare: metrics[name]}, from_zero=True) if name else None
    partners = {"training": f"train/{bare}", "held out": f"eval/{bare}"}
    return line_chart(
        bare.replace("_", " "), {label: metrics[each] for label, each in partners.items() if each in metrics}
    )


def _is_curve(metrics: Metrics, name: str) -> bool:
    """Two values are a before and an after, which the tables show."""
    return name in metrics and len(metrics[name].x) > 2


def _drawn(charts: Iterable[Chart | None]) -> list[Chart]:
    return [chart for chart in charts if chart]

"""Groups a run's metrics into charts."""

import re

import numpy as np

from harness.report.page.charts import Chart, Curve, line_chart
from harness.report.page.run_data import Metrics

_BY_POSITION = re.compile(r"(.+)_(\d+)")  # a vector metric, such as ce_position_3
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
    names = [name for name in metrics if name.startswith(prefixes) and name not in _SHOWN_ELSEWHERE]
    charts: dict[str, dict[str, Curve]] = {}
    for name in sorted(names, key=lambda name: name not in _FIRST):
        if _is_curve(metrics, name):
            title, label = _chart_and_label(metrics, name)
            charts.setdefault(title, {})[label] = metrics[name]
    return [chart for title, curves in charts.items() if (chart := line_chart(title, curves))]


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


def _train_and_eval_chart(metrics: Metrics, name: str) -> Chart | None:
    kind, _, bare = name.partition("/")
    if kind not in ("train", "eval"):
        return line_chart(bare.replace("_", " "), {bare: metrics[name]}, from_zero=True) if name else None
    names = {"training": f"train/{bare}", "held out": f"eval/{bare}"}
    curves = {label: metrics[each] for label, each in names.items() if each in metrics}
    return line_chart(bare.replace("_", " "), curves)


def _is_curve(metrics: Metrics, name: str) -> bool:
    """A metric with only two values (before and after) is shown in a table instead."""
    return name in metrics and len(metrics[name].x) > 2

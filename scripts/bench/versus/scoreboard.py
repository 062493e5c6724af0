"""Ratios with their spread, as JSON and as a table."""

import math
import os
import platform
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from versus.contest import Contest, SideResult

Json = dict[str, Any]


def machine(device: str) -> Json:
    processor = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].strip(": \t")
    packages = ("torch", "transformers", "specforge", "speculators", "lightly", "trl", "peft")
    return {
        "processor": processor or platform.machine(),
        "device": device if device == "cpu" else torch.get_device_module(device).get_device_name(),
        "cores": len(os.sched_getaffinity(0)),
        "versions": {"python": platform.python_version()} | {name: version(name) for name in packages},
    }


def ratio(theirs: Sequence[float], ours: Sequence[float]) -> tuple[float, float]:
    """Of the total times, so that a cost that comes only now and then counts; and its standard error over rounds."""
    value = sum(theirs) / sum(ours)
    residuals = np.array(theirs) - value * np.array(ours)
    return value, float(residuals.std(ddof=1) / math.sqrt(len(ours)) / np.mean(ours))


def score(contest: Contest, standings: Sequence[SideResult]) -> Json:
    ours, *others = standings
    sides = [{"name": ours.side.name, "seconds": ours.seconds, "peak_mib": ours.peak_mib}]
    for other in others:
        side, (speed, error) = other.side, ratio(other.seconds, ours.seconds)
        memory = ours.peak_mib / other.peak_mib if side.memory_target and ours.peak_mib is not None else None
        sides.append(
            {
                "name": side.name,
                "seconds": other.seconds,
                "peak_mib": other.peak_mib,
                "difference": other.difference if side.has_results else None,
                "speed": _against(speed, side.speed_target, at_least=True) | {"standard_error": error},
                "memory": None if memory is None else _against(memory, side.memory_target, at_least=False),
            }
        )
    return {"title": contest.title, "threads": contest.threads, "sides": sides}


def as_text(scored: Json) -> str:
    lines = [scored["title"]]
    for side in scored["sides"]:
        cells = [f"  {side['name']:<34}{np.mean(side['seconds']):8.3f} s"]
        if side["peak_mib"] is not None:
            cells.append(f"{side['peak_mib']:5.0f} MiB")
        if speed := side.get("speed"):
            cells.append(f"ours is {speed['ratio']:.3f}x ± {speed['standard_error']:.3f} as fast{_verdict(speed)}")
        if memory := side.get("memory"):
            cells.append(f"in {memory['ratio']:.3f} of the memory{_verdict(memory)}")
        if side.get("difference") is not None:
            cells.append(f"results within {side['difference']:.0e}")
        lines.append("  ".join(cells))
    return "\n".join(lines)


def _against(value: float, target: float | None, *, at_least: bool) -> Json:
    met = None if target is None else value >= target if at_least else value <= target
    return {"ratio": value, "target": target, "met": met}


def _verdict(measure: Json) -> str:
    if measure["target"] is None:
        return ""
    return f" (target {measure['target']:.3g}: {'met' if measure['met'] else 'SHORT'})"

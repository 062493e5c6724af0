"""The whole job's bottleneck, whether or not its ranks differ."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from harness.diag.stragglers.analysis import Window

_OVERHEAD = 0.25  # anything but computing is the bottleneck from this fraction of the time on

_FINDINGS = {
    "compute": "Computing",
    "data": "Waiting for data",
    "communication": "Communication",
    "checkpoint": "Saving checkpoints",
    "host": "Work on the host, such as garbage collection and logging,",
}
_ADVICE = {
    "compute": "Only faster steps help: try train.precision=bf16, train.compile=true or more ranks.",
    "data": "Move the data to faster storage, give each rank more cores, or raise loader.prefetch.",
    "communication": "Raise loader.batch_size or the micro-batch, try parallel=hsdp for fsdp, or check the network.",
    "checkpoint": "Raise checkpoint.every, or put the run on faster storage.",
    "host": "Set diag.gc.every=100, and look for slow observers.",
}


def bottleneck(window: Window, between: Mapping[str, float]) -> dict[str, Any]:
    """The report's fields. `between` is the seconds of the window in `checkpoint` and `observe`, outside its steps."""
    steps = window.compute.shape[1]
    seconds = {  # per step, of the rank that the others wait for
        "compute": window.compute.max(axis=0).mean(),
        "data": window.data.max(axis=0).mean(),
        "communication": window.transfer.mean() * (len(window.wait) > 1),
        "checkpoint": between["checkpoint"] / steps,
        "host": window.gc.max(axis=0).mean() + np.median(window.other.max(axis=0)) + between["observe"] / steps,
    }
    return name_bottleneck(seconds)


def name_bottleneck(seconds: Mapping[str, Any]) -> dict[str, Any]:
    shares = {name: round(float(seconds[name] / (sum(seconds.values()) or 1)), 3) for name in _FINDINGS}
    overhead = max(list(shares)[1:], key=shares.__getitem__)
    name = overhead if shares[overhead] >= _OVERHEAD else "compute"
    return {"bottleneck": name, "bottleneck_share": shares[name], "bottleneck_action": _ADVICE[name], "time": shares}


def bottleneck_message(found: Mapping[str, Any]) -> str:
    """`found` has a report's fields."""
    finding = f"{_FINDINGS[found['bottleneck']]} takes {found['bottleneck_share']:.0%} of a step."
    is_drilled = found.get("drill") and found["bottleneck"] != "compute"
    drill = f" A drill is running: {found['drill']}." if is_drilled else ""
    return f"{finding} {found['bottleneck_action']}{drill}"

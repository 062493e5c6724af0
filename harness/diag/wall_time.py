"""`wall_time.json`: where a run's time went, over all its launches. Imports no torch."""

import json
import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Self

from harness.diag.activity import ActivityClock
from harness.engine.observer import Observer, StepRecord
from harness.errors import UserError
from harness.io.files import read_json_file, write_atomic
from harness.io.run_folder import RunFolder
from harness.trace import listening

FORMAT_VERSION = 1
PARTS = {
    "start_up": "start-up",
    "steps": "steps",
    "evaluation": "evaluation",
    "saving": "saving",
    "repeated": "steps repeated after a restart",
    "other": "other",
}
log = logging.getLogger(__name__)

_PART_OF = {"step": "steps", "evaluate": "evaluation", "checkpoint": "saving", "export": "saving"}
_WRITE_SECONDS = 5.0  # a kill loses at most this much, and no step's time


def read_wall_time(folder: RunFolder) -> dict[str, float]:
    """Seconds. Empty if the run recorded none."""
    if not folder.wall_time.exists():
        return {}
    seconds = read_json_file(folder.wall_time, FORMAT_VERSION)["seconds"]
    return {part: float(seconds[part]) for part in PARTS}


def before_resume(folder: RunFolder, step: int) -> dict[str, float]:
    """What earlier launches spent. Call it while the metrics still have the steps after `step`, which are repeated."""
    seconds = dict.fromkeys(PARTS, 0.0)
    try:
        seconds |= read_wall_time(folder) | {"steps": 0.0}
        for row in folder.read_metrics():
            seconds["steps" if row["step"] <= step else "repeated"] += row.get("time/step") or 0.0
    except UserError as error:  # as after a power cut, which must not prevent the resume
        log.info("The wall time lacks some of the earlier launches': %s", error)
    return seconds


class WallTimeRecorder(Observer):
    """For rank 0. `started` is when this launch began, by `time.monotonic`."""

    def __init__(self, folder: RunFolder, started: float, earlier: Mapping[str, float]) -> None:
        self._folder, self._started, self._seconds = folder, started, dict.fromkeys(PARTS, 0.0) | dict(earlier)
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        self._seconds["start_up"] += time.monotonic() - self._started
        self._clock = ActivityClock("start_up")
        self._cleanup.enter_context(listening(self._clock))
        self._write()
        return self

    def on_step(self, record: StepRecord) -> None:
        if self._clock.outside == "start_up" or time.monotonic() - self._written >= _WRITE_SECONDS:
            self._write()
            self._clock.outside = "other"

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._cleanup.close()
        self._write()

    def _write(self) -> None:
        for activity, seconds in self._clock.take().items():
            self._seconds[_PART_OF.get(activity, activity if activity in PARTS else "other")] += seconds
        self._written, rounded = time.monotonic(), {part: round(each, 3) for part, each in self._seconds.items()}
        try:
            write_atomic(self._folder.wall_time, json.dumps({"version": FORMAT_VERSION, "seconds": rounded}) + "\n")
        except OSError as error:  # a write that the run cannot do without reports a full disk
            log.info("%s could not be written: %s", self._folder.wall_time, error)

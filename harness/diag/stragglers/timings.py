"""`timings.jsonl`: the raw timings from which the straggler reports are computed, and can be rebuilt.

Each launch writes a header line with `start`, `hosts` and thresholds. A line per window follows, in microseconds.
"""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from harness.diag.config import FaultConfig, ScoreThresholds, StragglerConfig
from harness.diag.stragglers.report import TIMES, Detector, WindowDetails
from harness.errors import UserError
from harness.io.files import read_jsonl, write_atomic
from harness.io.run_folder import DiagDir

FORMAT_VERSION = 1


def header_line(start: int, hosts: Sequence[str], config: StragglerConfig, drill: FaultConfig | None) -> dict[str, Any]:
    thresholds = {"threshold": config.threshold, "scores": dataclasses.asdict(config.scores)}
    drilled = {"drill": dataclasses.asdict(drill)} if drill and drill.kind and not drill.happens_once else {}
    return {"start": start, "hosts": list(hosts), "columns": TIMES, **thresholds, **drilled}


def detector_for(header: dict[str, Any]) -> Detector:
    drill = FaultConfig(**header["drill"]) if "drill" in header else None
    return Detector(header["hosts"], header["threshold"], ScoreThresholds(**header["scores"]), drill)


def rows_of(window: dict[str, Any]) -> np.ndarray:
    """`window` holds `times` [ranks, steps, TIMES] and `work` [ranks, steps]."""
    work = np.array(window["work"], dtype=np.float64)
    seconds = np.array(window["times"], dtype=np.float64).reshape(*work.shape, len(TIMES)) / 1e6
    return np.dstack([seconds, work])


def report_window(detector: Detector, window: dict[str, Any]) -> dict[str, Any]:
    rows, details = rows_of(window), None
    sections = {name: [us and us / 1e6 for us in medians] for name, medians in window["sections"].items()}
    if "loading" in window:
        loading = np.array(window["loading"], dtype=np.float64).reshape(*rows.shape[:2], 2) / [1, 1e6]
        between = {name: us / 1e6 for name, us in window["between"].items()}
        details = WindowDetails(loading, between, *map(window.get, ("shares", "probe", "gpus")))
    return detector.report(window["step"], rows, sections, details)


def as_line(record: dict[str, Any]) -> str:
    return json.dumps({**record, "version": FORMAT_VERSION}) + "\n"


def replay(path: Path) -> list[dict[str, Any]]:
    reports: list[dict[str, Any]] = []
    detector = None
    for record in read_jsonl(path, FORMAT_VERSION):
        if "start" in record:  # a resumed run repeats the steps after `start`
            detector = detector_for(record)
            reports = [report for report in reports if report["step"] <= record["start"]]
        elif detector is None:
            raise UserError(f"{path} lacks its header line. Restore it from a copy.")
        else:
            reports.append(report_window(detector, record))
    return reports


def rebuild_reports(diag: DiagDir) -> Path:
    """Rewrite `stragglers.jsonl`, unless it is up to date: a running job may have it open."""
    path, text = diag.stragglers, "".join(map(as_line, replay(diag.timings)))
    return path if path.is_file() and path.read_bytes() == text.encode() else write_atomic(path, text)

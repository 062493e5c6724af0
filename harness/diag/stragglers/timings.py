"""`timings.jsonl`: the raw timings from which the straggler reports are computed, and can be rebuilt.

Each launch writes a header line with `start`, `hosts` and thresholds. A line per window follows, in microseconds.
"""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from harness.diag.config import ScoreThresholds, StragglerConfig
from harness.diag.stragglers.report import TIMES, Detector
from harness.errors import UserError
from harness.io.files import read_jsonl, write_atomic
from harness.io.run_folder import DiagDir

FORMAT_VERSION = 1


def header_line(start: int, hosts: Sequence[str], config: StragglerConfig) -> dict[str, Any]:
    thresholds = {"threshold": config.threshold, "scores": dataclasses.asdict(config.scores)}
    return {"start": start, "hosts": list(hosts), "columns": TIMES, **thresholds}


def detector_for(header: dict[str, Any]) -> Detector:
    return Detector(header["hosts"], header["threshold"], ScoreThresholds(**header["scores"]))


def report_window(detector: Detector, window: dict[str, Any]) -> dict[str, Any]:
    """`window` holds `times` [ranks, steps, TIMES], `work` [ranks, steps] and each section's median per rank."""
    work = np.array(window["work"], dtype=np.float64)
    seconds = np.array(window["times"], dtype=np.float64).reshape(*work.shape, len(TIMES)) / 1e6
    sections = {name: [us and us / 1e6 for us in medians] for name, medians in window["sections"].items()}
    return detector.report(window["step"], np.dstack([seconds, work]), sections)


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

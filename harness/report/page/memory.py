"""Data for the report's Memory section: a curve per rank, and each rank's peak by category and scope."""

from typing import Any

import numpy as np

from harness.diag.memory.record import FORMAT_VERSION, read_peaks
from harness.io.files import read_jsonl
from harness.io.run_folder import DiagDir
from harness.report.page.charts import Curve, line_chart

_MAX_RANKS = 8


def memory_section(diag: DiagDir) -> dict[str, Any]:
    """Of many ranks, those with the highest peaks."""
    peaks, folders = read_peaks(diag), {rank: each for rank, each in diag.ranks().items() if each.memory.exists()}
    shown = sorted(sorted(folders, key=lambda rank: -peaks.get(rank, {}).get("bytes", 0))[:_MAX_RANKS])
    curves: dict[str, dict[str, Curve]] = {"device": {}, "host": {}}
    for rank in shown:
        rows = list(read_jsonl(folders[rank].memory, FORMAT_VERSION))
        for place, by_rank in curves.items():
            if samples := [(row["step"], row[f"{place}_bytes"]) for row in rows if f"{place}_bytes" in row]:
                by_rank[f"rank {rank}"] = Curve(*np.array(samples, np.float64).T)
    titles = {"device": "Device memory between steps", "host": "Host memory between steps, without mapped files"}
    charts = [
        line_chart(titles[place], by_rank, width=548, unit="bytes", from_zero=True) for place, by_rank in curves.items()
    ]
    section = {"charts": [*filter(None, charts)], "peaks": {rank: peaks[rank] for rank in shown if rank in peaks}}
    return section | {"ranks": len(folders), "shown": len(shown)} if any(section.values()) else {}

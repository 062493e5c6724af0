"""Joins the ranks' timelines, finds who waited for whom, and writes a trace that Perfetto opens. Imports no torch.

Hosts' clocks differ, so a step's timelines are aligned where its last collective ends, which all ranks leave together.
The steps follow each other directly: what lay between them is left out.
"""

import json
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from harness.io.files import read_json_file, write_atomic
from harness.io.run_folder import DiagDir

FORMAT_VERSION = 1
_NOTABLE = 0.02  # of a step; a shorter wait for another rank is not attributed


@dataclass(frozen=True)
class TimeSpan:
    rank: int
    step: int
    phase: str
    name: str  # the innermost scope of the user's, or else the phase
    start: int  # microseconds
    end: int
    waits_for: int | None = None  # the last rank to reach this collective
    arrival: int = 0  # when that rank did

    @property
    def label(self) -> str:
        return self.name if self.waits_for is None else f"waits for rank {self.waits_for}"


def read_timeline(diag: DiagDir) -> list[TimeSpan]:
    """Of the steps that all ranks recorded. A resume on fewer ranks leaves older files, which are passed over."""
    paths = {rank: folder.timeline for rank, folder in diag.ranks().items() if folder.timeline.exists()}
    files = {rank: read_json_file(path, FORMAT_VERSION) for rank, path in paths.items()}
    size = next((file["world_size"] for file in files.values()), 0)
    recorded = {rank: {each["step"]: each["spans"] for each in files[rank]["steps"]} for rank in files if rank < size}
    spans: list[TimeSpan] = []
    for step in sorted(set.intersection(*map(set, recorded.values())) if recorded else ()):
        rows = _with_waits_attributed([_aligned(rank, step, steps[step]) for rank, steps in recorded.items()])
        shift = max((span.end for span in spans), default=0) - min(row[0].start for row in rows)
        spans += [_shifted(span, shift) for row in rows for span in row]
    return spans


def write_trace(path: Path, spans: list[TimeSpan]) -> Path:
    """In Chrome's trace event format. An arrow leads from the last rank's arrival to the end of each wait for it."""
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": rank + 1, "args": {"name": f"rank {rank}"}}
        for rank in sorted({span.rank for span in spans})
    ]
    for number, span in enumerate(spans):
        timing = {"ts": span.start, "dur": span.end - span.start, "args": {"step": span.step}}
        events.append({"ph": "X", "name": span.label, "cat": span.phase, **_track(span.rank), **timing})
        if span.waits_for is not None:
            arrow = {"name": "waits", "cat": "wait", "id": number}
            events.append({"ph": "s", **arrow, **_track(span.waits_for), "ts": span.arrival})
            events.append({"ph": "f", "bp": "e", **arrow, **_track(span.rank), "ts": max(span.arrival, span.end - 1)})
    trace = {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"version": FORMAT_VERSION}}
    return write_atomic(path, json.dumps(trace))


def _track(rank: int) -> dict[str, int]:
    return {"pid": rank + 1, "tid": rank + 1}  # Perfetto keeps 0 for the kernel


def _shifted(span: TimeSpan, by: int) -> TimeSpan:
    return replace(span, start=span.start + by, end=span.end + by, arrival=span.arrival + by)


def _aligned(rank: int, step: int, recorded: list[tuple[str, list[str], int]]) -> list[TimeSpan]:
    ends = accumulate(duration for *_, duration in recorded)
    spans = [
        TimeSpan(rank, step, phase, scopes[0] if scopes and phase != "wait" else phase, end - duration, end)
        for (phase, scopes, duration), end in zip(recorded, ends, strict=True)
    ]
    anchor = next((span.end for span in reversed(spans) if span.phase == "wait"), 0)
    return [_shifted(span, -anchor) for span in spans]


def _with_waits_attributed(rows: list[list[TimeSpan]]) -> list[list[TimeSpan]]:
    """All ranks enter the same collectives in the same order. The one that waits least in each came last."""
    waits = [[span for span in row if span.phase == "wait"] for row in rows]
    if len({len(each) for each in waits}) > 1:
        return rows
    notable, attributed = _NOTABLE * (rows[0][-1].end - rows[0][0].start), {}
    for collective in zip(*waits, strict=True):
        last = min(collective, key=lambda span: span.end - span.start)
        for span in collective:
            if (span.end - span.start) - (last.end - last.start) > notable:
                attributed[span] = replace(span, waits_for=last.rank, arrival=last.start)
    return [[attributed.get(span, span) for span in row] for row in rows]

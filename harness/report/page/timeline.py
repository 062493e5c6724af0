"""Data for the report's timeline of all ranks."""

from collections import Counter
from dataclasses import dataclass, replace

from harness.diag.timeline.merge import TimeSpan
from harness.report.page.charts import Axis

_WIDTH, _LEFT = 1120, 66  # pixels
_MAX_RANKS = 16


@dataclass(frozen=True)
class TimelineView:
    x: Axis  # milliseconds
    rows: dict[int, list[tuple[float, float, TimeSpan]]]  # by rank: each span's left end and width
    steps: dict[int, float]  # the left end of each
    ranks: int
    awaited: tuple[int, float] | None  # the rank that the others waited for longest, and that in ms per step and peer


def timeline_view(spans: list[TimeSpan]) -> TimelineView:
    """Of many ranks, those that were waited for come first."""
    x = Axis(0, max(1, *(span.end for span in spans)) / 1000, _LEFT, _WIDTH - 14)
    waited: Counter[int] = Counter()
    steps: dict[int, float] = {}
    for span in spans:
        steps[span.step] = min(steps.get(span.step, _WIDTH), float(x(span.start / 1000)))
        if span.waits_for is not None:
            waited[span.waits_for] += max(0, span.arrival - span.start)
    ranks = sorted({span.rank for span in spans})
    shown = sorted(sorted(ranks, key=lambda rank: -waited[rank])[:_MAX_RANKS])
    rows: dict[int, list[tuple[float, float, TimeSpan]]] = {rank: [] for rank in shown}
    for span in (each for each in spans if each.rank in rows):
        left, right = float(x(span.start / 1000)), float(x(span.end / 1000))
        if right - left < 0.3:
            continue
        if (row := rows[span.rank]) and (last := row[-1][2]).label == span.label and last.step == span.step:
            left = row.pop()[0]  # only what is too short to draw lay between them
            row.append((left, round(right - left, 1), replace(span, start=last.start)))
        else:
            row.append((left, round(right - left, 1), span))
    awaited = [(rank, us / 1000 / len(steps) / (len(ranks) - 1)) for rank, us in waited.most_common(1)]
    return TimelineView(x, rows, steps, len(ranks), awaited[0] if awaited else None)

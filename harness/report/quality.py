"""Decides whether the runs of arm B reached a better quality than those of A, over their seeds."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from harness.diag.phases.compare import NO_CHANGE, NOT_COMPARABLE
from harness.intervals import student_95
from harness.io.run_folder import RunRecord
from harness.report.ranking import measure, quality_of
from harness.terminal import shown_path

BETTER, WORSE, TOO_FEW = "better", "worse", "too few seeds"
_ROUNDING = 1e-3  # relative; what another layout alone may change


def compare_quality(a: Sequence[RunRecord], b: Sequence[RunRecord]) -> dict[str, Any]:
    found = {record.path: quality_of(record) for record in (*a, *b)}
    for record in (*a, *b):
        if found[record.path]["value"] is None:
            why = "has no quality metric" if record.status == "finished" else f"is {record.status}, not finished"
            return {"verdict": NOT_COMPARABLE, "reason": f"{shown_path(record.path)} {why}"}
    measures = dict.fromkeys(measure(found[each.path]["metric"], each.settings["loss"]["name"]) for each in (*a, *b))
    if len(measures) > 1:
        return {"verdict": NOT_COMPARABLE, "reason": f"the metric differs: {' against '.join(measures)}"}

    before, after = (_by_seed(arm, found) for arm in (a, b))
    means = statistics.fmean(before.values()), statistics.fmean(after.values())
    delta, paired = means[1] - means[0], before.keys() == after.keys()
    parts = [_over_seeds(before, after)] if min(len(before), len(after)) > 1 else []
    for arm in (a, b):  # of the held-out data, which more seeds do not narrow
        if margins := [margin for each in arm if (margin := found[each.path]["margin"]) is not None]:
            parts.append(statistics.fmean(margins))
    margin, first = math.hypot(*parts), found[a[0].path]
    verdict = BETTER if (delta > 0) == first["higher_is_better"] else WORSE
    if abs(delta) <= max(margin, _ROUNDING * abs(means[0])):
        verdict = NO_CHANGE
    elif min(len(before), len(after)) == 1:
        verdict = TOO_FEW
    return {
        "verdict": verdict,
        "metric": first["metric"],
        "higher_is_better": first["higher_is_better"],
        "a": means[0],
        "b": means[1],
        "delta": delta,
        "interval": [delta - margin, delta + margin] if parts else None,
        "seeds": {"a": sorted(before), "b": sorted(after)},
        "paired": paired,
    }


def _by_seed(arm: Sequence[RunRecord], found: dict[Any, Any]) -> dict[int, float]:
    """Runs of one seed count once, since repeating a run shows nothing of the noise."""
    values = defaultdict(list)
    for record in arm:
        values[record.settings["seed"]].append(found[record.path]["value"])
    return {seed: statistics.fmean(own) for seed, own in values.items()}


def _over_seeds(before: dict[int, float], after: dict[int, float]) -> float:
    """Half the 95% interval of the difference: Student's over pairs of the same seed, or else Welch's."""
    if before.keys() == after.keys():
        differences = [after[seed] - before[seed] for seed in before]
        return student_95(len(differences) - 1) * statistics.stdev(differences) / math.sqrt(len(differences))
    shares = [(statistics.variance(arm.values()) / len(arm), len(arm) - 1) for arm in (before, after)]
    if not (variance := sum(share for share, _ in shares)):
        return 0.0
    degrees = variance**2 / sum(share**2 / own for share, own in shares)
    return student_95(max(1, math.floor(degrees + 1e-9))) * math.sqrt(variance)

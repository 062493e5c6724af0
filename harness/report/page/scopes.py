"""`scope_stats.html`, from `scope_stats.jsonl`."""

from typing import Any

import numpy as np

from harness.diag.scopes.analysis import StepSample, load
from harness.engine.observer import Findings
from harness.errors import format_bytes
from harness.io.run_folder import RankDir
from harness.report.page.charts import Curve, line_chart
from harness.report.page.render import write_page

_SCOPES_SHOWN = 10
_MAX_POINTS = 4000


def publish_scopes(folder: RankDir) -> Findings:
    stats = load(folder)
    if not stats.samples and not stats.failure:
        return Findings()
    samples = sorted(stats.samples, key=lambda sample: (-sample.root.peak, -sample.step))
    views = [_view(sample) for sample in samples]
    page = write_page(folder.scope_stats_page, "scopes.html", stats=stats, views=views)
    findings = Findings(pages={"diag/scope_stats": page})
    if samples:
        findings.notes.append(f"scope-stats: {peak_message(samples[0])} See {page}.")
        findings.numbers["memory/sampled_peak_bytes"] = samples[0].root.peak
        findings.tables["memory/peak_scopes"] = [
            {"scope": " > ".join(scope.path), "site": scope.site, "peak": scope.own_peak, "allocated": scope.allocated}
            for scope in samples[0].highest(_SCOPES_SHOWN)
        ]
    return findings


def peak_message(sample: StepSample) -> str:
    path = sample.peak_scope.path
    where = path[-1] if len(path) < 3 else f"{path[-1]} ({path[1]})"
    return f"{where} set the peak of {format_bytes(sample.root.peak)} at step {sample.step}."


def _view(sample: StepSample) -> dict[str, Any]:
    ns, live = np.array(sample.timeline, dtype=np.float64).T
    curves = {"live": Curve(ns / 1e6, live)}
    chart = line_chart(
        "Live bytes at each scope's entry, peak and exit",
        curves,
        width=1100,
        height=230,
        unit="bytes",
        x_unit="ms",
        max_points=_MAX_POINTS,
    )
    return {"sample": sample, "chart": chart, "highest": sample.highest(_SCOPES_SHOWN), "peak_scope": sample.peak_scope}

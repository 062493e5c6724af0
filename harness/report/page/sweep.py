"""`report.html` of a sweep: the rankings, the jobs' curves together, and what differs between them."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from harness.config.record import as_setting, flattened
from harness.errors import UserError, listed
from harness.io.files import read_json_file
from harness.io.sweep_folder import SweepFolder
from harness.report.page.charts import Axis
from harness.report.page.render import number, write_page
from harness.report.page.run_data import Problems
from harness.report.page.sweep_charts import against_each_key, curves
from harness.report.page.verdicts import TONES, Verdict, job_alerts
from harness.report.ranking import folder_of, measure

_MAX_ALERTS = 8


def write_sweep_report(folder: SweepFolder) -> Path:
    sweep, problems = read_json_file(folder.summary), Problems()
    try:
        jobs = {int(job["job"]): _job(folder, job, problems) for job in sweep["jobs"]}
        rankings = [_ranking(folder, ranking, jobs, problems) for ranking in sweep["rankings"] if ranking["rows"]]
        found = list(_verdicts(jobs, rankings))
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(f"{folder.summary} is damaged ({error!r}). Run the sweep again.") from None
    found += [Verdict("warn", "Part of this page is missing.", problem) for problem in problems.found]
    settings = [job["settings"] for job in jobs.values() if job["settings"]]
    keys = dict.fromkeys(key for each in settings for key in each)
    varied = [key for key in keys if any(each.get(key) != settings[0].get(key) for each in settings)]
    return write_page(
        folder.report,
        "sweep.html",
        name=folder.path.resolve().name,
        verdicts=found,
        jobs=jobs,
        rankings=rankings,
        varied=varied,
        common={key: settings[0][key] for key in keys if key not in varied},
    )


def _job(sweep: SweepFolder, job: dict[str, Any], problems: Problems) -> dict[str, Any]:
    folder = sweep.job(folder_of(job))
    settings = flattened(problems.read(folder.config, folder.read_settings, {}))
    metadata: dict[str, Any] = problems.read(folder.run_json, folder.read_metadata, {}) if folder.is_run else {}
    return {
        **{key: job[key] for key in ("job", "name", "status", "metric", "value")},
        "folder": folder_of(job),
        "link": quote(folder_of(job)),
        "values": job.get("values", {}),
        "measure": job["metric"] and measure(job["metric"], job.get("loss", "")),
        "tone": TONES.get(job["status"], "warn"),
        "error": job.get("error") or metadata.get("error") or metadata.get("stopped_by") or "",
        "alerts": problems.read(folder.run_json, lambda: job_alerts(folder), []) if metadata else [],
        "has_page": folder.report.is_file(),
        "settings": {key: as_setting(value) for key, value in settings.items()},
    }


def _ranking(folder: SweepFolder, ranking: dict[str, Any], jobs: dict[int, Any], problems: Problems) -> dict[str, Any]:
    """Adds the positions of each row's mean, interval and seeds on a common axis, in percent of its width."""
    values = [[jobs[job]["value"] for job in row["jobs"] if jobs[job]["value"] is not None] for row in ranking["rows"]]
    ends = [
        [row["mean"] + sign * (row.get("margin") or row["spread"] or 0) for sign in (-1, 1)] for row in ranking["rows"]
    ]
    extent = [value for group in (*values, *ends) for value in group]
    margin = 0.05 * (max(extent) - min(extent)) or 1.0
    scale = Axis(min(extent) - margin, max(extent) + margin, 0, 100)
    rows = [
        {
            "margin": None,
            "tied_with": [],
            **row,
            "at": scale(row["mean"]),
            "reach": [*map(scale, own_ends)],
            "dots": [*map(scale, own)],
        }
        for row, own, own_ends in zip(ranking["rows"], values, ends, strict=True)
    ]
    title = f"{ranking['metric']} ({'higher' if ranking['higher_is_better'] else 'lower'} is better)"
    own = [job for job in jobs.values() if job["measure"] in (ranking["metric"], None)]
    leading = [jobs[row["jobs"][0]] for row in rows]  # one seed of each setting, the best first
    metric = leading[0]["metric"]
    names = list(dict.fromkeys([metric, "eval/loss", "train/loss"]))
    return {
        **ranking,
        "title": title,
        "rows": rows,
        "scatters": list(against_each_key(metric, own, rows[0]["jobs"])),
        "charts": list(curves(folder, names, leading + [job for job in own if job not in leading], problems)),
    }


def _alerts(jobs: dict[int, Any]) -> Iterator[Verdict]:
    """Each once, with the jobs that have it and the first one's detail."""
    grouped: dict[tuple[str, str], tuple[Verdict, list[str]]] = {}
    for place, job in jobs.items():
        for alert in job["alerts"]:
            key = (alert.title, alert.detail if alert.title.endswith(":") else "")
            grouped.setdefault(key, (alert, []))[1].append(str(place))
    by_severity = sorted(grouped.values(), key=lambda each: each[0].tone != "bad")
    for alert, places in by_severity[:_MAX_ALERTS]:
        whose = "All jobs" if len(places) == len(jobs) > 1 else f"Job{'s' * (len(places) > 1)} {listed(places)}"
        yield alert._replace(title=f"{whose}. {alert.title}")
    if len(grouped) > _MAX_ALERTS:
        yield Verdict("warn", f"{len(grouped) - _MAX_ALERTS} more alerts are on the jobs' pages.")


def _verdicts(jobs: dict[int, Any], rankings: list[dict[str, Any]]) -> Iterator[Verdict]:
    counts = Counter(job["status"] for job in jobs.values())
    others = ", ".join(f"{count} {status}" for status, count in counts.items() if status != "finished")
    unfinished = counts.keys() - {"finished", "pruned"}
    tone = "bad" if counts["failed"] or counts["killed"] else "warn" if unfinished or not jobs else "good"
    yield Verdict(tone, f"{counts['finished']} of {len(jobs)} jobs finished.", others and f"{others}.")
    yield from _alerts(jobs)
    for ranking in rankings:
        best, *rest = ranking["rows"]
        detail = f"{ranking['metric']} is {number(best['mean'])}"
        if not rest:
            yield Verdict("note", f"The only setting with this metric: {best['name']}.", f"{detail}.")
        elif tied := [ranking["rows"][rank - 1]["name"] for rank in best["tied_with"]]:
            detail = f"Its {detail}, which cannot be told from that of {'; '.join(tied)}."
            yield Verdict("warn", f"No clear winner: {best['name']} leads.", detail)
        else:
            detail += f", ahead of {rest[0]['name']} by {number(abs(best['mean'] - rest[0]['mean']))}"
            is_unsure = None in (best["spread"], rest[0]["spread"])
            yield Verdict(
                "good", f"Best: {best['name']}.", detail + ". With one seed, that may be noise" * is_unsure + "."
            )

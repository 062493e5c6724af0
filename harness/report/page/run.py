"""`report.html`: a run on one page."""

import base64
import shlex
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

from harness.diag import autoload
from harness.diag.files import flattened, rank_folders
from harness.diag.stragglers.report import section_rows
from harness.files import read_document
from harness.report.page import curves, ranks
from harness.report.page.evidence import Evidence, as_setting
from harness.report.page.render import duration, number, write_page
from harness.report.page.verdicts import TONES, verdicts

_MOST_ROWS = 200
_RANK_FILES = ("deps.html", "deps.txt", "scope_stats.html", "phases.log", "profile_step*.json")


def write_run_report(folder: Path) -> Path:
    return write_from(Evidence(folder))


def write_from(run: Evidence) -> Path:
    folder = run.folder
    read, record, diag = run.problems.read, folder / "run.json", folder / "diag"
    stragglers = read(diag / "stragglers.jsonl", ranks.read_stragglers, ranks.Stragglers())
    quality = read(record, lambda _: run.facts.get("quality", {}).get("metric"), None)
    sections = {
        "tiles": read(record, lambda _: list(_tiles(run, quality)), []),
        "leading": curves.leading(run.metrics, quality),
        "training": curves.section(run.metrics, "train/"),
        "evaluation": curves.section(run.metrics, "eval/"),
        "evaluation_rows": curves.evaluation_rows(run.metrics),
        "speed": curves.section(run.metrics, "time/", "throughput/", "memory/", "data/padding_share", "data/rank_"),
        "tables": read(folder / "media", lambda _: dict(_tables(run)), {}),
        "pictures": read(folder / "media", lambda _: dict(_pictures(run)), {}),
        "ranks": read(diag, lambda _: _ranks(diag, stragglers), {}),
        "data": read(record, lambda _: _data(run), {}),
        "links": _links(folder),
        "provenance": read(record, lambda _: _provenance(run.facts), {}),
        "settings": {key: as_setting(value) for key, value in run.settings.items()},
    }
    name = f"{run.settings.get('loss.name', 'A run')} on {run.settings.get('model.name', 'an unknown model')}"
    heading = {"name": name, "folder": folder.resolve().name, "tone": TONES.get(str(run.facts.get("status")), "warn")}
    found = verdicts(run, stragglers)  # last, as it names what could not be read
    return write_page(folder / "report.html", "run.html", facts=run.facts, verdicts=found, **heading, **sections)


def _tiles(run: Evidence, quality: str | None) -> Iterator[tuple[str, str, str]]:
    for name in dict.fromkeys([quality or "eval/loss", "eval/loss", "train/loss"]):
        if name in run.metrics:
            steps, values = run.metrics[name]
            start = f"from {number(float(values[0]))} at step {steps[0]:,.0f}" if len(steps) > 1 else ""
            yield name, number(run.last(name)), start
    if (seconds := run.median("time/step")) is not None:
        yield "median step", duration(seconds), f"{duration(run.total('time/step') or 0)} in all"
    for name in [name for name in curves.rates() if name in run.metrics][:1]:
        mfu = run.median("throughput/mfu")
        yield name.partition("/")[2].replace("_", " "), number(run.median(name)), f"MFU {mfu:.0%}" if mfu else "median"
    if machines := run.facts.get("hardware"):
        layout = [run.facts["backend"], run.settings.get("parallel.kind"), run.facts["precision"]]
        yield "ranks", number(len(machines)), ", ".join(filter(None, layout))


def _tables(run: Evidence) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    for name, (step, path) in run.latest_media("json").items():
        if name.startswith("eval-") and (rows := read_document(path)["rows"]):
            cut = f", the first {_MOST_ROWS} of {len(rows):,} rows" if len(rows) > _MOST_ROWS else ""
            yield f"{name.removeprefix('eval-')}, at step {step:,}{cut}", [dict(row) for row in rows[:_MOST_ROWS]]


def _pictures(run: Evidence) -> Iterator[tuple[str, str]]:
    for name, (step, path) in run.latest_media("png").items():
        yield f"{name.removeprefix('eval-')}, at step {step:,}", base64.b64encode(path.read_bytes()).decode()


def _ranks(diag: Path, stragglers: ranks.Stragglers) -> dict[str, Any]:
    recent = ranks.recent_steps(diag)
    by_step = ranks.busy_by_step(recent)
    # Single steps show more than windows do, where the logs' tails reach back as far as the first window.
    whole = by_step and (not stragglers.busy or by_step[0].step <= stragglers.busy[0].step)
    latest = stragglers.latest
    sections = section_rows(latest) if latest and latest.get("scores") else []
    return {
        "heat": ranks.heat_map(by_step if whole else stragglers.busy),
        "breakdown": ranks.breakdown(recent),
        "span": (by_step[0].step, by_step[-1].step) if by_step else None,
        "scored_at": latest and latest["step"],
        "scores": sorted(latest["ranks"], key=lambda row: -row["compute_ms"])[:_MOST_ROWS] if latest else [],
        "sections": sorted(sections, key=lambda row: not row["flagged"])[:_MOST_ROWS],
    }


def _data(run: Evidence) -> dict[str, dict[str, Any]]:
    counted = ("examples", "tokens", "targets", "padding")
    trained: dict[str, Any] = {name: run.total(f"data/{name}") for name in counted if f"data/{name}" in run.metrics}
    if (epoch := run.last("data/epoch")) is not None:
        trained["epochs begun"] = epoch + 1
    trained |= {f"{kind} steps": run.last(f"train/{kind}_steps") for kind in ("empty", "skipped") if trained}
    source = {
        key: value for key, value in flattened(run.facts.get("data", {})).items() if key != "warnings" and value != {}
    }
    source = {key: value if isinstance(value, int | float) else as_setting(value) for key, value in source.items()}
    return {title: facts for title, facts in (("As read", source), ("Trained on", trained)) if facts}


def _links(folder: Path) -> dict[str, dict[str, str]]:
    def linked(files: Iterator[Path]) -> dict[str, str]:
        return {file.name: quote(file.relative_to(folder).as_posix()) for file in files if file.is_file()}

    links = {"run": linked(file for place in (folder, folder / "diag") for file in sorted(place.glob("[!.]*.*")))}
    links["run"].pop("report.html", None)
    for rank, own in rank_folders(folder / "diag").items():
        files = [file for pattern in _RANK_FILES for file in sorted(own.glob(pattern))]
        links[f"rank {rank}"] = linked(iter([*files, folder / "logs" / f"rank{rank}.log"]))
    return links


def _provenance(facts: dict[str, Any]) -> dict[str, Any]:
    machines = facts.get("hardware", [])
    found = {
        "command": shlex.join(facts.get("command", [])),
        "working directory": facts.get("working_directory"),
        "commit": f"{facts.get('commit') or 'unknown'}{', with ' + facts['diff'] if facts.get('diff') else ''}",
        "model": " at ".join(str(value) for value in facts.get("model", {}).values()),
        "started": facts.get("started"),
        "ended": facts.get("ended"),
        "hosts": ", ".join(dict.fromkeys(machine["host"] for machine in machines)),
        "devices": ", ".join(dict.fromkeys(machine["device_name"] for machine in machines)),
        "autoload": "; ".join(dict.fromkeys(map(autoload.as_line, facts.get("autoload", [])))),
        "versions": ", ".join(f"{name} {version}" for name, version in facts.get("versions", {}).items()),
    }
    if facts.get("started") and facts.get("ended"):
        span = datetime.fromisoformat(facts["ended"]) - datetime.fromisoformat(facts["started"])
        found["ended"] = f"{facts['ended']}, {duration(span.total_seconds())} later"
    return {name: value for name, value in found.items() if value}

"""`report.html`: a run on one page."""

import base64
import shlex
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

from harness.config.record import as_setting, flattened
from harness.diag import autoload
from harness.diag.action_log import describe, read_actions
from harness.diag.stragglers.report import section_rows
from harness.diag.timeline.merge import read_timeline, write_trace
from harness.diag.wall_time import PARTS, read_wall_time
from harness.io.files import read_json_file
from harness.io.run_folder import DiagDir, RankDir, RunFolder
from harness.report.page import charts, ranks, samples
from harness.report.page.memory import memory_section
from harness.report.page.render import duration, number, write_page
from harness.report.page.run_data import RunData
from harness.report.page.timeline import timeline_view
from harness.report.page.verdicts import TONES, verdicts

_MAX_ROWS = 200


def write_run_report(folder: RunFolder) -> Path:
    return write_from(RunData(folder))


def write_from(run: RunData) -> Path:
    folder = run.folder
    read, record, diag = run.problems.read, folder.run_json, folder.diag
    stragglers = read(diag.stragglers, lambda: ranks.read_stragglers(diag.stragglers), ranks.Stragglers())
    quality = read(record, lambda: run.metadata.get("quality", {}).get("metric"), None)
    timelines, memories = RankDir(diag.path / "rank*").timeline, RankDir(diag.path / "rank*").memory
    if spans := read(timelines, lambda: read_timeline(diag), []):
        write_trace(diag.timeline, spans)
    shares = read(diag.actions, lambda: ranks.shares_chart(diag, run.step), None)
    sections = {
        "wall_time": {
            PARTS[part]: each for part, each in read(folder.wall_time, lambda: read_wall_time(folder), {}).items()
        },
        "timeline": timeline_view(spans) if spans else None,
        "rank_curves": [*filter(None, [shares]), *charts.section(run.metrics, "ranks/", "bottleneck/")],
        "actions": read(diag.actions, lambda: [*map(describe, read_actions(diag))][-_MAX_ROWS:], []),
        "memory": read(memories, lambda: memory_section(diag), {}),
        "tiles": read(record, lambda: list(_tiles(run, quality)), []),
        "leading": charts.leading(run.metrics, quality),
        "training": charts.section(run.metrics, "train/"),
        "evaluation": charts.section(run.metrics, "eval/"),
        "evaluation_rows": charts.evaluation_rows(run.metrics),
        "speed": charts.section(run.metrics, "time/", "throughput/", "data/padding_share", "data/rank_"),
        "tables": read(folder.media, lambda: dict(_tables(run)), {}),
        "samples": read(folder.media, lambda: list(_samples(run)), []),
        "pictures": read(folder.media, lambda: dict(_pictures(run)), {}),
        "ranks": read(diag.path, lambda: _ranks(diag, stragglers), {}),
        "data": read(record, lambda: _data(run), {}),
        "sources": read(record, lambda: _sources(run), []),
        "links": _links(folder),
        "provenance": read(record, lambda: _provenance(run.metadata), {}),
        "settings": {key: as_setting(value) for key, value in run.settings.items()},
    }
    name = f"{run.settings.get('loss.name', 'A run')} on {run.settings.get('model.name', 'an unknown model')}"
    tone = TONES.get(str(run.metadata.get("status")), "warn")
    heading = {
        "name": name,
        "folder": folder.path.resolve().name,
        "tone": tone,
        "has_drill": run.settings.get("diag.fault.kind"),
    }
    found = verdicts(run, stragglers)  # last, because it lists the files that could not be read
    return write_page(folder.report, "run.html", metadata=run.metadata, verdicts=found, **heading, **sections)


def _tiles(run: RunData, quality: str | None) -> Iterator[tuple[str, str, str]]:
    for name in dict.fromkeys([quality or "eval/loss", "eval/loss", "train/loss"]):
        if name in run.metrics:
            steps, values = run.metrics[name]
            start = f"from {number(float(values[0]))} at step {steps[0]:,.0f}" if len(steps) > 1 else ""
            if f"{name}_high" in run.metrics:
                start = f"95%: {number(run.last(f'{name}_low'))} to {number(run.last(f'{name}_high'))}"
            yield name, number(run.last(name)), start
    if (seconds := run.median("time/step")) is not None:
        yield "median step", duration(seconds), f"{duration(run.total('time/step') or 0)} in all"
    for name in [name for name in charts.RATES if name in run.metrics][:1]:
        mfu = run.median("throughput/mfu")
        yield name.partition("/")[2].replace("_", " "), number(run.median(name)), f"MFU {mfu:.0%}" if mfu else "median"
    if machines := run.metadata.get("hardware"):
        layout = [run.metadata["backend"], run.settings.get("parallel.kind"), run.metadata["precision"]]
        yield "ranks", number(len(machines)), ", ".join(filter(None, layout))


def _tables(run: RunData) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    for name, (step, path) in run.latest_media("json").items():
        if name.startswith("eval-") and (rows := read_json_file(path)["rows"]) and not samples.is_samples(rows):
            cut = f", the first {_MAX_ROWS} of {len(rows):,} rows" if len(rows) > _MAX_ROWS else ""
            yield f"{name.removeprefix('eval-')}, at step {step:,}{cut}", [dict(row) for row in rows[:_MAX_ROWS]]


def _samples(run: RunData) -> Iterator[samples.AnswerHistory]:
    for name, (_, path) in run.latest_media("json").items():
        if name.startswith("eval-") and (rows := read_json_file(path)["rows"]) and samples.is_samples(rows):
            yield from samples.histories(
                sorted(each for each in run.folder.media_files() if each[1].parent == path.parent)
            )


def _pictures(run: RunData) -> Iterator[tuple[str, str]]:
    for name, (step, path) in run.latest_media("png").items():
        yield f"{name.removeprefix('eval-')}, at step {step:,}", base64.b64encode(path.read_bytes()).decode()


def _ranks(diag: DiagDir, stragglers: ranks.Stragglers) -> dict[str, Any]:
    recent = ranks.recent_steps(diag)
    by_step = ranks.busy_by_step(recent)
    # Prefer per-step times to per-window ones, if the tails of the phase logs reach back to the first window.
    per_step = by_step and (not stragglers.busy or by_step[0].step <= stragglers.busy[0].step)
    latest = stragglers.latest
    sections = section_rows(latest) if latest and latest.get("scores") else []
    return {
        "heat": ranks.heat_map(by_step if per_step else stragglers.busy),
        "breakdown": ranks.breakdown(recent),
        "span": (by_step[0].step, by_step[-1].step) if by_step else None,
        "scored_at": latest and latest["step"],
        "scores": sorted(latest["ranks"], key=lambda row: -row["compute_ms"])[:_MAX_ROWS] if latest else [],
        "sections": sorted(sections, key=lambda row: not row["flagged"])[:_MAX_ROWS],
    }


def _data(run: RunData) -> dict[str, dict[str, Any]]:
    counted = ("examples", "tokens", "targets", "padding")
    trained: dict[str, Any] = {name: run.total(f"data/{name}") for name in counted if f"data/{name}" in run.metrics}
    if (epoch := run.last("data/epoch")) is not None:
        trained["epochs begun"] = epoch + 1
    trained |= {f"{kind} steps": run.last(f"train/{kind}_steps") for kind in ("empty", "skipped") if trained}
    source = {
        key: value if isinstance(value, int | float) else as_setting(value)
        for key, value in flattened(run.metadata.get("data", {})).items()
        if key not in ("warnings", "sources", "inputs") and value not in ({}, [], None)
    }
    return {title: counts for title, counts in (("As read", source), ("Trained on", trained)) if counts}


def _sources(run: RunData) -> list[dict[str, Any]]:
    return [
        {
            "source": source["name"],
            "format": source["format"],
            "weight": source["weight"],
            "examples": source["examples"],
            "share of examples": f"{source['example_share']:.1%}",
            "targets": source["targets"],
            "share of targets": f"{source['target_share']:.1%}",
            "latest loss": run.last(f"train/{source['name']}/loss"),
        }
        for source in run.metadata.get("data", {}).get("sources", [])
    ]


def _links(folder: RunFolder) -> dict[str, dict[str, str]]:
    def linked(files: Iterable[Path]) -> dict[str, str]:
        return {file.name: quote(file.relative_to(folder.path).as_posix()) for file in files if file.is_file()}

    top = [file for place in (folder.path, folder.diag.path) for file in sorted(place.glob("[!.]*.*"))]
    links = {"run": linked(file for file in top if file != folder.report)}
    for rank, rank_dir in folder.diag.ranks().items():
        files = [
            rank_dir.deps_page,
            rank_dir.deps_text,
            rank_dir.scope_stats_page,
            rank_dir.phases,
            *rank_dir.profiles(),
            folder.log(rank),
        ]
        links[f"rank {rank}"] = linked(files)
    return links


def _provenance(metadata: dict[str, Any]) -> dict[str, Any]:
    machines = metadata.get("hardware", [])
    found = {
        "command": shlex.join(metadata.get("command", [])),
        "working directory": metadata.get("working_directory"),
        "commit": ", with ".join(filter(None, [metadata.get("commit") or "unknown", metadata.get("diff")])),
        "model": " at ".join(str(value) for value in metadata.get("model", {}).values()),
        "started": metadata.get("started"),
        "ended": metadata.get("ended"),
        "hosts": ", ".join(dict.fromkeys(machine["host"] for machine in machines)),
        "devices": ", ".join(dict.fromkeys(machine["device_name"] for machine in machines)),
        "autoload": "; ".join(dict.fromkeys(map(autoload.as_line, metadata.get("autoload", [])))),
        "versions": ", ".join(f"{name} {version}" for name, version in metadata.get("versions", {}).items()),
    }
    if metadata.get("started") and metadata.get("ended"):
        span = datetime.fromisoformat(metadata["ended"]) - datetime.fromisoformat(metadata["started"])
        found["ended"] = f"{metadata['ended']}, {duration(span.total_seconds())} later"
    return {name: value for name, value in found.items() if value}

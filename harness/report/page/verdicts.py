"""The findings at the top of a run's report."""

from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from harness.config.compose import resume_command
from harness.diag.action_log import describe, read_actions
from harness.diag.config import FaultConfig, enabled_diagnostics, not_reached, too_short_note
from harness.diag.deps import analysis as deps
from harness.diag.deps.text import gradient_message
from harness.diag.scopes import analysis as scopes
from harness.diag.stragglers.bottleneck import bottleneck_message
from harness.diag.stragglers.messages import alert
from harness.errors import plural
from harness.io.files import read_json_file, read_jsonl
from harness.io.run_folder import DiagDir, RankDir, RunFolder
from harness.report.page.ranks import Stragglers, read_stragglers
from harness.report.page.run_data import RunData
from harness.report.page.scopes import peak_message

TONES = {  # by status
    **{"finished": "good", "stopped": "warn", "failed": "bad", "killed": "bad"},
    **{"running": "note", "pruned": "note"},
}

_SEVERITY = ("bad", "warn", "good", "note")
_MAX_PER_SOURCE = 4
_HAS_DRILL = "This run has a drill:"
# By a diagnostic's name, the files that it writes for a rank.
_OUTPUTS: dict[str, Callable[[DiagDir, RankDir], list[Path]]] = {
    "dep-gen": lambda _, rank: [rank.deps],
    "scope-stats": lambda _, rank: [rank.scope_stats_page],
    "The profiler": lambda _, rank: rank.profiles(),
    "The phase log": lambda _, rank: [rank.phases],
    "The straggler detector": lambda diag, _: [diag.stragglers],
}


class Verdict(NamedTuple):
    tone: str
    title: str
    detail: str = ""


def verdicts(run: RunData, stragglers: Stragglers) -> list[Verdict]:
    """The run's final status and its drill, then the other findings, most severe first."""
    diag, any_rank = run.folder.diag, RankDir(run.folder.diag.path / "rank*")
    drill, found = run.problems.read(run.folder.config, lambda: list(_drill(run)), []), list[Verdict]()
    sources = [
        (diag.hang_report, _hang(run, diag.hang_report)),
        (diag.stragglers, _stragglers(run, stragglers)),
        (run.folder.run_json, _run_warnings(run)),
        (diag.actions, _actions(diag)),
        (any_rank.deps, _graph(diag)),
        (any_rank.scope_stats, _memory(diag)),
        (any_rank.problems, _diagnostic_warnings(run)),
        (run.folder.alerts, _recorded_alerts(run, found)),
    ]
    for path, source in sources:
        with run.problems.reading(path):
            own = list(source)
            more = len(own) - _MAX_PER_SOURCE
            found += own if more < 2 else [*own[:_MAX_PER_SOURCE], Verdict("note", f"{more} more are in {path.name}.")]
    found += [Verdict("warn", "Part of this page is missing.", problem) for problem in run.problems.found]
    return [_final_status(run), *drill, *sorted(found, key=lambda verdict: _SEVERITY.index(verdict.tone))]


def job_alerts(folder: RunFolder) -> list[Verdict]:
    """What a sweep's page repeats from a job's: its drill and its warnings."""
    run, path = RunData(folder, {"train/loss", "train/skipped_steps", "train/empty_steps"}), folder.diag.stragglers
    _, *found = verdicts(run, run.problems.read(path, lambda: read_stragglers(path), Stragglers()))
    return [each for each in found if each.tone in ("bad", "warn") or each.title == _HAS_DRILL]


def silent_diagnostics(run: RunData) -> list[str]:
    """The diagnostics that are enabled but wrote nothing. A killed run cannot warn about them itself."""
    if run.metadata.get("status") == "running":
        return []
    diag, too_short = run.folder.diag, not_reached(run.settings, run.step)
    ranks = list(diag.ranks().values()) or [diag.rank(0)]
    return [
        name
        for name in enabled_diagnostics(run.settings)
        if name not in too_short
        if not any(file.exists() and file.stat().st_size for rank in ranks for file in _OUTPUTS[name](diag, rank))
    ]


def _final_status(run: RunData) -> Verdict:
    status, cause = str(run.metadata.get("status")), run.metadata.get("error") or run.metadata.get("stopped_by") or ""
    if status == "finished":
        return Verdict("good", f"Finished {run.step:,} steps.")
    if status == "running":
        is_live = run.settings.get("diag.live_page.enabled")
        later = "The run keeps this page up to date." if is_live else "Run `harness report` again for later steps."
        return Verdict("note", f"Still running, at step {run.step:,}.", f"As of {datetime.now(UTC):%F %T} UTC. {later}")
    if status == "killed":
        cause = f"It recorded no end, and no process holds its folder. Continue with: {resume_command(run.folder.path)}"
    return Verdict(TONES.get(status, "warn"), f"{status.capitalize()} after step {run.step:,}.", cause)


def _hang(run: RunData, path: Path) -> Iterator[Verdict]:
    if path.exists():
        tone = "bad" if run.metadata.get("status") in ("failed", "killed") else "note"  # a resume may have got past it
        yield Verdict(tone, "The watchdog reported:", read_json_file(path)["verdict"])


def _stragglers(run: RunData, found: Stragglers) -> Iterator[Verdict]:
    for windows in sorted(found.confirmed.values(), key=len, reverse=True):
        title, *rest = alert(*windows[-1]).splitlines()
        yield Verdict("warn", title, f"{' '.join(rest)} Confirmed in {len(windows):,} of {found.judged:,} windows.")
    if bottleneck := found.bottleneck:
        tone = "note" if (name := bottleneck["bottleneck"]) == "compute" else "warn"
        yield Verdict(tone, f"Bottleneck: {name}.", bottleneck_message(bottleneck))
    elif 2 * found.communication_bound > found.judged:  # version 0.1 named no bottleneck
        detail = "Every rank mostly waits. Raise the batch size, or check the network."
        yield Verdict("warn", "Communication-bound.", detail)
    if found.confirmed or run.metadata.get("world_size") == 1:
        return
    if found.judged:
        unconfirmed = f", of which {found.suspected:,} had an unconfirmed suspect" if found.suspected else ""
        yield Verdict("good", "No straggler.", f"Windows judged: {found.judged:,}{unconfirmed}.")
    elif found.busy:
        yield Verdict("note", "Stragglers were not judged.", "Too few steps were timed.")


def _drill(run: RunData) -> Iterator[Verdict]:
    if run.settings.get("diag.fault.kind"):
        drill = FaultConfig(**{key: run.settings[f"diag.fault.{key}"] for key in ("kind", "rank", "step", "size")})
        yield Verdict("note", _HAS_DRILL, f"{drill.description}.")


def _recorded_alerts(run: RunData, shown: Sequence[Verdict]) -> Iterator[Verdict]:
    """The last of each title, unless a verdict has that title already."""
    latest = {each["text"].partition("\n")[0]: each for each in read_jsonl(run.folder.alerts)}
    for title in (title for title in latest if all(title != verdict.title for verdict in shown)):
        detail = " ".join(latest[title]["text"].splitlines()[1:])
        yield Verdict("warn", title, f"{detail} At step {latest[title]['step']:,}.".lstrip())


def _actions(diag: DiagDir) -> Iterator[Verdict]:
    lines = list(read_actions(diag))
    if deals := [line for line in lines if line["action"] == "rebalance"]:
        yield Verdict("note", f"Rebalanced {plural(len(deals), 'time')}.", describe(deals[-1]))
    yield from (Verdict("note", "Traced.", describe(line)) for line in lines if line["action"] == "trace")


def _run_warnings(run: RunData) -> Iterator[Verdict]:
    if skipped := run.last("train/skipped_steps"):
        yield Verdict("warn", f"Skipped steps: {skipped:,.0f}.", "Their loss or gradient was not finite.")
    if empty := run.last("train/empty_steps"):
        yield Verdict("warn", f"Steps with nothing to learn from: {empty:,.0f}.", "They changed no weight.")
    if len({(each["effective"], each["torch_npu_loaded"]) for each in run.metadata.get("autoload", [])}) > 1:
        yield Verdict("warn", "The ranks differ in their autoload state.")
    if warnings := run.metadata.get("data", {}).get("warnings"):
        yield Verdict("warn", "Reading the data raised warnings.", "\n".join(warnings))
    if resumes := run.metadata.get("resumes"):
        places = "; ".join(f"after step {each['step']:,} on {each['world_size']} rank(s)" for each in resumes)
        yield Verdict("note", "Resumed", f"{places}.")
    note = too_short_note(not_reached(run.settings, run.step))
    if note and run.metadata.get("status") in ("finished", "stopped", "pruned"):
        yield Verdict("note", note)


def _graph(diag: DiagDir) -> Iterator[Verdict]:
    """Uses the lowest rank with a graph, whose file also lists the other ranks' collectives."""
    for folder in [each for each in diag.ranks().values() if each.deps.exists()][:1]:
        graph = deps.load(folder)
        passed = graph.agreement.same and graph.document["parameters_without_gradient"] == []
        tone = "good" if passed else "bad" if graph.agreement.same is False else "warn"
        yield Verdict(tone, gradient_message(graph), graph.agreement.message)


def _memory(diag: DiagDir) -> Iterator[Verdict]:
    recorded = [scopes.load(folder) for folder in diag.ranks().values() if folder.scope_stats.exists()]
    failures = [Verdict("bad" if stats.out_of_memory else "note", stats.failure) for stats in recorded if stats.failure]
    yield from sorted(failures, key=lambda verdict: verdict.tone != "bad")  # an OOM is the likely cause of the rest
    if samples := [(sample, stats.header["rank"]) for stats in recorded for sample in stats.samples]:
        sample, rank = max(samples, key=lambda pair: (pair[0].root.peak, pair[0].step))
        yield Verdict("note", f"Memory was highest on rank {rank}.", peak_message(sample))


def _diagnostic_warnings(run: RunData) -> Iterator[Verdict]:
    """The diagnostics' warnings, except "produced nothing" ones that a later resume has made obsolete."""
    silent = silent_diagnostics(run)
    folders = run.folder.diag.ranks().values()
    logged = [problem for folder in folders for problem in read_jsonl(folder.problems)]
    too_short = not_reached(run.settings, run.step)
    logged = [each for each in logged if not (each["idle"] and each["diagnostic"] in too_short)]  # as version 0.1 did
    current = [each for each in logged if not each["idle"] or each["diagnostic"] in silent or each["step"] == run.step]
    yield from (Verdict("warn", message) for message in dict.fromkeys(each["message"] for each in current))
    unexplained = [name for name in silent if all(each["diagnostic"] != name for each in current)]
    yield from (Verdict("warn", f"{name} was enabled but produced nothing.") for name in unexplained)

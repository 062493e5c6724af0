"""What a reader of a run's page must know first."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from harness.diag.deps import analysis as deps
from harness.diag.deps.text import gradient_words
from harness.diag.scopes import analysis as scopes
from harness.diag.stragglers.report import alert
from harness.io.files import read_json_file, read_jsonl
from harness.io.run_folder import DiagDir, RankDir
from harness.report.page.ranks import Stragglers
from harness.report.page.run_data import RunData
from harness.report.page.scopes import peak_words

TONES = {"finished": "good", "stopped": "warn", "running": "warn", "failed": "bad"}  # by status

_URGENCY = ("bad", "warn", "good", "note")
_MOST_OF_A_KIND = 4
# Each diagnostic's name and switch, and the files that it leaves for a rank.
_OUTPUTS: dict[tuple[str, str], Callable[[DiagDir, RankDir], list[Path]]] = {
    ("dep-gen", "diag.dep_gen.enabled"): lambda _, rank: [rank.deps],
    ("scope-stats", "diag.scope_stats.enabled"): lambda _, rank: [rank.scope_stats_page],
    ("The profiler", "diag.profiler.enabled"): lambda _, rank: rank.profiles(),
    ("The phase log", "diag.phases.enabled"): lambda _, rank: [rank.phases],
    ("The straggler detector", "diag.straggler.enabled"): lambda diag, _: [diag.stragglers],
}


class Verdict(NamedTuple):
    tone: str
    title: str
    detail: str = ""


def verdicts(run: RunData, stragglers: Stragglers) -> list[Verdict]:
    """The ending first, then the worst."""
    diag, any_rank = run.folder.diag, RankDir(run.folder.diag.path / "rank*")
    sources = [
        (diag.hang_report, _hang(run, diag.hang_report)),
        (diag.stragglers, _stragglers(run, stragglers)),
        (run.folder.run_json, _record(run)),
        (any_rank.deps, _graph(diag)),
        (any_rank.scope_stats, _memory(diag)),
        (any_rank.problems, _complaints(run)),
    ]
    found: list[Verdict] = []
    for path, source in sources:
        with run.problems.reading(path):
            own = list(source)
            more = len(own) - _MOST_OF_A_KIND
            found += own if more < 2 else [*own[:_MOST_OF_A_KIND], Verdict("note", f"{more} more are in {path.name}.")]
    found += [Verdict("warn", "Part of this page is missing.", problem) for problem in run.problems.found]
    return [_ending(run), *sorted(found, key=lambda verdict: _URGENCY.index(verdict.tone))]


def silent_diagnostics(run: RunData) -> list[str]:
    """Those that the config enables, but that left nothing. After a kill they could not say so themselves."""
    off = "diag.straggler.enabled" if run.settings.get("diag.straggler.level") == 0 else None
    diag = run.folder.diag
    ranks = list(diag.ranks().values()) or [diag.rank(0)]
    return [
        name
        for (name, switch), outputs in _OUTPUTS.items()
        if run.settings.get(switch) and switch != off
        if not any(file.exists() and file.stat().st_size for rank in ranks for file in outputs(diag, rank))
    ]


def _ending(run: RunData) -> Verdict:
    status, cause = str(run.metadata.get("status")), run.metadata.get("error") or run.metadata.get("stopped_by") or ""
    if status == "finished":
        return Verdict("good", f"Finished {run.step:,} steps.")
    if status == "running":
        return Verdict("warn", f"No ending is recorded after step {run.step:,}.", "It is still running, or was killed.")
    return Verdict(TONES.get(status, "warn"), f"{status.capitalize()} after step {run.step:,}.", cause)


def _hang(run: RunData, path: Path) -> Iterator[Verdict]:
    if path.exists():
        tone = "bad" if run.metadata.get("status") == "failed" else "note"  # a resume may have got past it
        yield Verdict(tone, "The watchdog reported:", read_json_file(path)["verdict"])


def _stragglers(run: RunData, found: Stragglers) -> Iterator[Verdict]:
    for windows in sorted(found.confirmed.values(), key=len, reverse=True):
        title, *rest = alert(*windows[-1]).splitlines()
        yield Verdict("warn", title, f"{' '.join(rest)} Confirmed in {len(windows):,} of {found.judged:,} windows.")
    if 2 * found.communication_bound > found.judged:
        yield Verdict(
            "warn", "Communication-bound.", "Every rank mostly waits. Raise the step size, or check the network."
        )
    if found.confirmed or run.metadata.get("world_size") == 1:
        return
    if found.judged:
        passing = f", of which {found.suspected:,} had a passing suspect" if found.suspected else ""
        yield Verdict("good", "No straggler.", f"Windows judged: {found.judged:,}{passing}.")
    elif found.busy:
        yield Verdict("note", "Stragglers were not judged.", "Too few steps were timed.")


def _record(run: RunData) -> Iterator[Verdict]:
    if skipped := run.last("train/skipped_steps"):
        yield Verdict("warn", f"Skipped steps: {skipped:,.0f}.", "Their loss or gradient was not finite.")
    if empty := run.last("train/empty_steps"):
        yield Verdict("warn", f"Steps with nothing to learn from: {empty:,.0f}.", "They changed no weight.")
    if len({(each["effective"], each["torch_npu_loaded"]) for each in run.metadata.get("autoload", [])}) > 1:
        yield Verdict("warn", "The ranks differ in their autoload state.")
    if warnings := run.metadata.get("data", {}).get("warnings"):
        yield Verdict("warn", "The data drew warnings.", "\n".join(warnings))
    if resumes := run.metadata.get("resumes"):
        places = "; ".join(f"after step {each['step']:,} on {each['world_size']} rank(s)" for each in resumes)
        yield Verdict("note", "Resumed", f"{places}.")


def _graph(diag: DiagDir) -> Iterator[Verdict]:
    """From the lowest rank that recorded one, which knows the others' collectives."""
    for folder in [each for each in diag.ranks().values() if each.deps.exists()][:1]:
        graph = deps.load(folder)
        sound = graph.agreement.same and graph.document["parameters_without_gradient"] == []
        tone = "good" if sound else "bad" if graph.agreement.same is False else "warn"
        yield Verdict(tone, gradient_words(graph), graph.agreement.words)


def _memory(diag: DiagDir) -> Iterator[Verdict]:
    recorded = [scopes.load(folder) for folder in diag.ranks().values() if folder.scope_stats.exists()]
    deaths = [Verdict("bad" if stats.out_of_memory else "note", stats.death) for stats in recorded if stats.death]
    yield from sorted(deaths, key=lambda verdict: verdict.tone != "bad")  # the others may only have lost a peer
    if samples := [(sample, stats.header["rank"]) for stats in recorded for sample in stats.samples]:
        sample, rank = max(samples, key=lambda pair: (pair[0].root.peak, pair[0].step))
        yield Verdict("note", f"Memory was highest on rank {rank}.", peak_words(sample))


def _complaints(run: RunData) -> Iterator[Verdict]:
    """A complaint of having produced nothing is out of date once a resume has produced something."""
    silent = silent_diagnostics(run)
    folders = run.folder.diag.ranks().values()
    said = [problem for folder in folders for problem in read_jsonl(folder.problems)]
    current = [each for each in said if not each["idle"] or each["diagnostic"] in silent or each["step"] == run.step]
    yield from (Verdict("warn", message) for message in dict.fromkeys(each["message"] for each in current))
    unexplained = [name for name in silent if all(each["diagnostic"] != name for each in current)]
    yield from (Verdict("warn", f"{name} was enabled but produced nothing.") for name in unexplained)

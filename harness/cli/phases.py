"""Statistics of a phase log: a run's own, or simpler's bind log."""

import argparse
from pathlib import Path

from harness.cli import options as shared
from harness.diag.phases.read import read_log
from harness.diag.phases.summary import Options, Summary, summarise
from harness.errors import plural
from harness.terminal import show, show_json


def main(arguments: list[str]) -> None:
    parser = shared.parser("phases", __doc__)
    parser.add_argument(
        "log", type=Path, metavar="LOG", help="a log file, or a run's folder for all of its ranks, or a sweep"
    )
    add_log_options(parser)
    options = parser.parse_args(arguments)
    options.log = shared.best_job_of(options.log)
    summary = summarise(read_log(options.log), log_options(options))
    shared.say_if_unfinished(options.log)
    if options.json:
        show_json(summary.facts)
    else:
        show(*_as_text(summary))


def add_log_options(parser: argparse.ArgumentParser) -> None:
    cold = parser.add_mutually_exclusive_group()
    cold.add_argument("--ranks", type=shared.positive_int, help="in a log without rank keys, this many binds are cold")
    cold.add_argument("--rounds", type=shared.positive_int, help="binds per rank, from which --ranks follows")
    parser.add_argument("--keep-cold", action="store_true", help="keep each rank's first group")
    shared.add_json(parser)


def log_options(options: argparse.Namespace) -> Options:
    return Options(options.ranks, options.rounds, options.keep_cold)


def _as_text(summary: Summary) -> list[str]:
    facts = summary.facts
    lines = [f"[stamp] {facts['stamp']}"] if facts["stamp"] else []
    lines += facts["autoload"]
    if "per_rank" in facts:
        lines.append(_step_counts(summary))
        for rank, own in facts["per_rank"].items():
            lines += _table(f"rank {rank}", {**own["phases_ms"], "step total": own["total_ms"]})
    else:
        lines.append(f"{facts['binds']} groups, {facts['warm']} of them warm, pooled over {facts['ranks']} rank(s).")
        total = (
            {"step total": facts["total_ms"]} if "total_ms" in facts else {"control plane": facts["control_plane_ms"]}
        )
        lines += _table("phase", facts["phases_ms"] | total)
        for key, words in (("unknown", "Unknown segments"), ("control_plane_absent", "Absent from the control plane")):
            lines += [f"{words}: {', '.join(facts[key])}."] if facts.get(key) else []
    return lines + [f"Warning: {warning}" for warning in facts["warnings"]]


def _step_counts(summary: Summary) -> str:
    """`facts` counts a step once for each rank."""
    groups = summary.log.keyed.values()
    steps, traced = len({each.step for each in groups}), len({each.step for each in groups if each.traced})
    warm, ranks = max(len(each.totals) for each in summary.series.values()), plural(summary.facts["ranks"], "rank")
    return f"{plural(steps, 'step')}{f' ({traced} traced)' if traced else ''} on {ranks}, {warm:,} of them warm."


def _table(title: str, rows: dict[str, dict[str, float] | None]) -> list[str]:
    width = max(map(len, [title, *rows]))
    lines = ["", f"{title:<{width}}  {'min ms':>10} {'median ms':>10} {'max ms':>10} {'n':>7}"]
    for name, row in rows.items():
        cells = (
            f"{row['min']:10.3f} {row['median']:10.3f} {row['max']:10.3f} {row['n']:7}" if row else "no complete group"
        )
        lines.append(f"{name:<{width}}  {cells}")
    return lines

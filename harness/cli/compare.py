"""Say whether B is faster than A, and whether it is better.

Exits 0 if it is or nothing changed, 1 if it is slower (with --by quality: worse), 3 if they are not comparable.
"""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.cli import options as shared
from harness.cli.phases import add_log_options, log_options
from harness.errors import plural
from harness.terminal import show, show_json

if TYPE_CHECKING:
    from harness.io.run_folder import RunRecord

_EXIT_CODES = {"slower": 1, "worse": 1, "not comparable": 3, "too few seeds": 3}  # 2 is a mistake in the command


def main(arguments: list[str]) -> None:
    parser = shared.parser("compare", __doc__)
    parser.usage = "%(prog)s [options] A B\n       %(prog)s [options] A1 A2 ... --vs B1 B2 ..."
    parser.add_argument("runs", nargs="+", type=Path, metavar="A", help="runs, sweeps (their best setting), phase logs")
    parser.add_argument("--vs", nargs="+", type=Path, metavar="B", help="the other arm, paired with A's in order")
    margin = "ignore a change within this many percent (default: 5 for one pair, 2 for several)"
    parser.add_argument("--margin", type=shared.non_negative, metavar="PERCENT", help=margin)
    parser.add_argument("--control", metavar="PHASE", help="an untouched phase; no verdict if it moved as well")
    parser.add_argument("--force", action="store_true", help="give a verdict though the arms are not comparable")
    parser.add_argument("--by", choices=("speed", "quality"), default="speed", help="what sets the exit status")
    add_log_options(parser)
    options = parser.parse_intermixed_args(arguments)
    if options.vs is None and len(options.runs) != 2:
        parser.error("name two runs, or put --vs between the arms: A1 A2 --vs B1 B2")

    from harness.io.run_folder import RunFolder, RunRecord
    from harness.report.quality import compare_quality
    from harness.report.ranking import runs_or_best_jobs

    named = (options.runs, options.vs) if options.vs else (options.runs[:1], options.runs[1:])
    # In the order of their folders, so that two sweeps' seeds pair up.
    paths = [[run for path in arm for run in sorted(runs_or_best_jobs(path))] for arm in named]
    if any(len({path.resolve() for path in arm}) < len(arm) for arm in paths):
        parser.error("an arm names the same run twice, which would hide the noise between runs")
    are_runs = all(RunFolder(path.expanduser()).is_run for arm in paths for path in arm)
    if options.by == "quality" and not are_runs:
        parser.error("--by quality needs runs' folders, not logs")
    records = [[RunRecord.open(path) for path in arm] for arm in paths] if are_runs else []
    is_timed = all(record.folder.diag.rank(0).phases.is_file() for arm in records for record in arm)
    result = _compare_speed(paths, options) if is_timed else _without_timings(records)
    result["quality"] = compare_quality(*records) if records else None
    for path in (*paths[0], *paths[1]):
        shared.say_if_unfinished(path)
    if options.json:
        show_json(result)
    else:
        show(*_as_text(result, options.by))
    if code := _EXIT_CODES.get((result["quality"] if options.by == "quality" else result)["verdict"]):
        sys.exit(code)


def _compare_speed(paths: list[list[Path]], options: argparse.Namespace) -> dict[str, Any]:
    from harness.diag.phases.arms import TimedRun
    from harness.diag.phases.compare import compare

    a, b = ([TimedRun.load(path, log_options(options)) for path in arm] for arm in paths)
    share = None if options.margin is None else options.margin / 100
    return compare(a, b, margin=share, control=options.control, force=options.force)


def _without_timings(records: "list[list[RunRecord]]") -> dict[str, Any]:
    """Their quality can still be compared."""
    from harness.config.record import flattened
    from harness.diag.phases.arms import differing_values
    from harness.diag.phases.compare import FORMAT_VERSION, NOT_COMPARABLE

    described = (
        [flattened(each.settings) | {"commit": each.metadata.get("commit")} for each in arm] for arm in records
    )
    return {
        "version": FORMAT_VERSION,
        "verdict": NOT_COMPARABLE,
        "comparable": False,
        "reason": "no phase log",
        "objections": ["no phase log: a run lacked diag.phases.enabled=true"],
        **{name: [str(each.path) for each in arm] for name, arm in zip("ab", records, strict=True)},
        "config_difference": differing_values(*described),
        "notes": [],
    }


def _as_text(result: dict[str, Any], by: str) -> list[str]:
    lines = [f"{name.upper()}: {' '.join(result[name])}" for name in "ab"]
    difference = result["config_difference"]
    lines += ["", "Config difference:" if difference else "Config difference: none."]
    lines += [f"  {key}: {values['a']} -> {values['b']}" for key, values in difference.items()]
    lines += ["", _quality(result["quality"])] if result["quality"] and by == "speed" else []
    refused = result["verdict"] == "not comparable"
    for rank, own in {} if refused else result["per_rank"].items():
        lines += _rank(rank, own, result["pooled"])
    lines += ["", *(f"Note: {note}" for note in result["notes"])]
    lines += [f"{'Refused' if refused else 'Forced despite'}: {objection}" for objection in result["objections"]]
    fix = "Fix that, or pass --force." if "per_rank" in result else "Their speed is unknown."
    advice = fix if refused else f"The margin is {result['margin']:.1%} of A."
    if by == "quality":  # the last line is what sets the exit status
        return [*lines, f"Speed: {result['verdict']}. {advice}", _quality(result["quality"])]
    return [*lines, f"Verdict: {result['verdict']}. {advice}"]


def _quality(found: dict[str, Any]) -> str:
    if "reason" in found:
        return f"Quality: {found['verdict']}, since {found['reason']}."
    counts = [len(found["seeds"][name]) for name in "ab"]
    seeds = (
        plural(counts[0], "seed") + ", in pairs" * (counts[0] > 1)
        if found["paired"]
        else "{} and {} seeds".format(*counts)
    )
    interval = ", 95% interval {:+.4f} to {:+.4f}".format(*found["interval"]) if found["interval"] else ""
    fix = " Give each arm two seeds or more." * (found["verdict"] == "too few seeds")
    return (
        f"Quality: {found['verdict']}. {found['metric']} ({'higher' if found['higher_is_better'] else 'lower'} is "
        f"better) went from {found['a']:.4f} to {found['b']:.4f}: {found['delta']:+.4f}{interval}, over {seeds}.{fix}"
    )


def _rank(rank: str, own: dict[str, Any], pooled: bool) -> list[str]:
    title = "all ranks, pooled" if pooled else f"rank {rank}"
    total = {"a": own["a_median_ms"], "b": own["b_median_ms"], "delta": own["median_delta_ms"]}
    rows = {**own["phases_ms"], "median of sums": total}
    width = max(map(len, [title, *rows]))
    lines = ["", f"{title:<{width}}  {'A ms':>10} {'B ms':>10} {'change':>10}"]
    for name, row in rows.items():
        share = f"{row['delta'] / row['a']:+8.1%}" if row["a"] else ""
        lines.append(f"{name:<{width}}  {row['a']:10.3f} {row['b']:10.3f} {row['delta']:+10.3f} {share}")
    low, high = own["interval_ms"]
    lines.append(f"95% interval {low:+.3f} to {high:+.3f} ms: {own['verdict']}.")
    if len(own["pair_deltas_ms"]) > 1:
        lines.append(f"Pair by pair: {', '.join(f'{delta:+.3f}' for delta in own['pair_deltas_ms'])} ms.")
    if own["min_of_sums_delta_ms"] is not None:
        lines.append(f"The fastest step changed by {own['min_of_sums_delta_ms']:+.3f} ms.")
    return lines

"""Statistics of a phase log. Totals are summed per group first, since each phase's minimum may be in another step."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from harness.diag.phases.read import Group, Log
from harness.errors import UserError

FORMAT_VERSION = 1
POOLED = "pooled"

_REQUIRED_SEGMENT = "host_orch"
_CONTROL_PLANE = ("host_orch", "graph_upload", "arena_h2d", "relocate", "sm_h2d")
_OTHER_SEGMENTS = ("args", "arena_build", "static_arena", "gm_heap", "shared_mem", "runtime_init", "host_view_close")


@dataclass(frozen=True)
class Options:
    """For lines without rank= and step=, `ranks` or `rounds` gives the number of cold (warm-up) groups to drop."""

    ranks: int | None = None
    rounds: int | None = None
    keep_cold: bool = False


@dataclass(frozen=True)
class Series:
    """Milliseconds, in the order of the warm groups."""

    totals: list[float]
    phases: dict[str, list[float]]


@dataclass(frozen=True)
class Summary:
    log: Log
    series: dict[str, Series]  # by rank, or `POOLED` alone
    facts: dict[str, Any]  # what `harness phases --json` prints


def summarise(log: Log, options: Options) -> Summary:
    series, facts = _keyed(log, options) if log.keyed else _unkeyed(log, options)
    head = {
        "version": FORMAT_VERSION,
        "options": {name: value for name, value in vars(options).items() if value},
        "stamp": log.stamps[0] if log.stamps else None,
        "autoload": list(log.autoload),
    }
    return Summary(log, series, {**head, **facts, "warnings": list(_warnings(log, facts, options))})


def describe(values: Sequence[float]) -> dict[str, float] | None:
    if not values:
        return None
    return {"min": min(values), "median": round(statistics.median(values), 9), "max": max(values), "n": len(values)}


def _keyed(log: Log, options: Options) -> tuple[dict[str, Series], dict[str, Any]]:
    groups = list(log.keyed.values())
    warm = [group for group in groups if not group.traced and (options.keep_cold or not group.cold)]
    _require_warm(log, warm, len(groups))
    by_rank: dict[int, list[Group]] = {}
    for group in sorted(warm, key=lambda group: (group.rank, group.step)):
        by_rank.setdefault(group.rank or 0, []).append(group)
    series = {
        str(rank): Series([sum(group.phases.values()) / 1e6 for group in of_rank], _by_phase(of_rank))
        for rank, of_rank in by_rank.items()
    }
    data = [value for of_rank in series.values() for value in of_rank.phases.get("data", [])]
    return series, {
        "ranks": len({group.rank for group in groups}),
        "groups": len(groups),
        "warm": len(warm),
        "traced": sum(group.traced for group in groups),
        "ragged": _ragged(warm),
        "per_rank": {
            rank: {"total_ms": describe(of_rank.totals), "phases_ms": _describe_phases(of_rank)}
            for rank, of_rank in series.items()
        },
        "pooled_data_median_ms": statistics.median(data) if data else None,
    }


def _unkeyed(log: Log, options: Options) -> tuple[dict[str, Series], dict[str, Any]]:
    binds = [group for group in log.unkeyed if _REQUIRED_SEGMENT in group.phases or not log.has_binds]
    if not binds:
        raise UserError(f"No bind in {log.path} has a {_REQUIRED_SEGMENT} segment. Name a log with complete binds.")
    ranks = options.ranks or (max(1, len(binds) // options.rounds) if options.rounds else 1)
    warm = binds if options.keep_cold else binds[ranks:]
    _require_warm(log, warm, len(binds))
    phases, ragged = _by_phase(warm), _ragged(warm)
    counted = [name for name in phases if name in _CONTROL_PLANE or not log.has_binds]
    complete = [group for group in warm if all(name in group.phases for name in counted)]
    series = Series([sum(group.phases[name] for name in counted) / 1e6 for group in complete], phases)
    facts = {
        "group_sizes": [len(group.phases) for group in log.unkeyed],
        "discarded_groups": len(log.unkeyed) - len(binds),
        "binds": len(binds),
        "ranks": ranks,
        "warm": len(warm),
        "ragged": ragged,
        "phases_ms": _describe_phases(series),
    }
    if not log.has_binds:
        return {POOLED: series}, {**facts, "total_ms": describe(series.totals)}
    return {POOLED: series}, {
        **facts,
        "unknown": sorted(set(phases) - {*_CONTROL_PLANE, *_OTHER_SEGMENTS}),
        "control_plane_absent": [name for name in _CONTROL_PLANE if name not in phases],
        "control_plane_partial": [name for name in _CONTROL_PLANE if name in ragged],
        "control_plane_ms": describe(series.totals),
    }


def _require_warm(log: Log, warm: list[Group], groups: int) -> None:
    if not warm:
        raise UserError(f"All {groups} groups in {log.path} are cold or traced. Run for longer, or pass --keep-cold.")


def _by_phase(groups: Iterable[Group]) -> dict[str, list[float]]:
    phases: dict[str, list[float]] = {}
    for group in groups:
        for name, ns in group.phases.items():
            phases.setdefault(name, []).append(ns / 1e6)
    return phases


def _describe_phases(series: Series) -> dict[str, dict[str, float] | None]:
    return {name: describe(values) for name, values in series.phases.items()}


def _ragged(groups: list[Group]) -> list[str]:
    """The phases that only some of the groups have."""
    return sorted(name for name, values in _by_phase(groups).items() if len(values) < len(groups))


def _warnings(log: Log, facts: dict[str, Any], options: Options) -> Iterable[str]:
    if not log.stamps:
        yield "No [stamp] line, so the command and commit are unknown."
    if not log.autoload:
        yield "No autoload record, so it is unknown whether torch_npu was loaded."
    if log.unreadable:
        yield f"Left out {len(log.unreadable)} broken phase line(s), the first at {log.unreadable[0]}."
    if log.keyed and log.unkeyed:
        yield f"Left out {len(log.unkeyed)} group(s) without rank= and step=, since the other lines have them."
    if log.keyed and (options.ranks or options.rounds):
        yield "--ranks and --rounds have no effect, since these lines name their rank and step."
    if facts.get("discarded_groups"):
        yield f"Discarded {facts['discarded_groups']} group(s) without {_REQUIRED_SEGMENT}."
    if facts["ragged"]:
        shifted = "" if log.keyed else " Interleaved ranks, a cut log or a lost segment can shift all later groups."
        yield f"Ragged groups: only some have {', '.join(facts['ragged'])}.{shifted}"
    if partial := facts.get("control_plane_partial"):
        yield f"Binds without {', '.join(partial)} are left out of the control plane's total."

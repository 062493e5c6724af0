"""Finds the ranks that caused a hang, from the status of every rank."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from harness.diag.watchdog.status import RankStatus

FORMAT_VERSION = 1


def hang_report(ranks: Sequence[RankStatus]) -> dict[str, Any]:
    """The contents of `hang_report.json`."""
    kind, culprits, verdict = _find_culprits(ranks)
    numbers = [rank["rank"] for rank in culprits]
    return {"version": FORMAT_VERSION, "kind": kind, "culprits": numbers, "verdict": verdict, "ranks": list(ranks)}


def _find_culprits(ranks: Sequence[RankStatus]) -> tuple[str, list[RankStatus], str]:
    if silent := [rank for rank in ranks if not rank["answered"]]:
        if frozen := [rank for rank in silent if rank["stack"]]:
            return "stuck", silent, f"{_who(frozen)} is stuck {_where(frozen[0])}, holding the GIL."
        return "dead", silent, f"{_who(silent)} does not answer: it is frozen, or was killed, perhaps by an OOM."

    busy = [rank for rank in ranks if not rank["pending"] and "wait" not in rank["scopes"]]
    fewest = min(rank["collectives"] for rank in ranks)
    behind = [rank for rank in ranks if rank["collectives"] == fewest]
    # A rank may be stuck in its backward pass with the all-reduce of an earlier bucket still under way.
    if stuck := busy or [rank for rank in behind if "wait" not in rank["scopes"] and len(behind) < len(ranks)]:
        return "stuck", stuck, f"{_who(stuck)} is stuck {_where(stuck[0])}."

    by_collective: defaultdict[str, list[RankStatus]] = defaultdict(list)
    for rank in ranks:
        by_collective[json.dumps(rank["pending"])].append(rank)
    groups = sorted(by_collective.values(), key=len)
    if len(groups) == 1:
        message = f"All ranks wait in the same {_collective(ranks[0])} {_where(ranks[0])}"
        return "transport", [], f"{message}, so suspect the network or a device."
    has_majority = len(groups[-1]) > len(groups[-2])
    culprits = [rank for group in (groups[:-1] if has_majority else groups) for rank in group]
    waits = "; ".join(f"{_who(each).lower()} waits in {_collective(each[0])} {_where(each[0])}" for each in groups[:3])
    culprits.sort(key=lambda rank: rank["rank"])
    return "mismatch", culprits, f"The ranks are in different collectives: {waits}."


def _who(ranks: Sequence[RankStatus]) -> str:
    more = f" (and {len(ranks) - 1} more)" if len(ranks) > 1 else ""
    return f"Rank {ranks[0]['rank']}{more}"


def _where(rank: RankStatus) -> str:
    return f"in phase {rank['phase']} of step {rank['step']}, at {rank['line']}"


def _collective(rank: RankStatus) -> str:
    pending = rank["pending"]
    return f"{pending['operation']}{pending['sizes'][0] if pending['sizes'] else ''}" if pending else "barrier"

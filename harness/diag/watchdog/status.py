"""Each rank's status during a hang, collected by the watchdog's thread, and the ranks that caused the hang."""

import json
import re
import socket
import sys
import sysconfig
import threading
import traceback
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from harness import trace
from harness.distributed import waits, world
from harness.distributed.world import SIDE_GROUP

RankStatus = dict[str, Any]

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_HARNESS = str(Path(trace.__file__).parent)
_WRAPPERS = (trace.__file__, waits.__file__, world.__file__)
_FAULTHANDLER_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


def training_stack() -> list[str]:
    """The main thread's stack, innermost frame last."""
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return [f"{entry.filename}:{entry.lineno} in {entry.name}" for entry in traceback.extract_stack(frame)]


def frozen_stack(dump: Path) -> list[str]:
    """The training thread's stack in a dump of `faulthandler`, which lists that thread last and innermost first."""
    text = dump.read_text(encoding="utf-8", errors="replace") if dump.exists() else ""
    frames = _FAULTHANDLER_FRAME.findall(text.rpartition("Thread 0x")[2])
    return [f"{file}:{line} in {function}" for file, line, function in reversed(frames)]


def source_line(stack: list[str]) -> str | None:
    """The innermost frame that is neither in a library nor in our wrappers of collectives."""
    for frame in reversed(stack):
        if not frame.startswith((*_WRAPPERS, "<")) and (frame.startswith(_HARNESS) or not frame.startswith(_LIBRARIES)):
            return frame
    return stack[-1] if stack else None


def rank_status(rank: int, step: int, scopes: list[str], since_ns: int) -> RankStatus:
    stack, collectives = training_stack(), _recorded_collectives(since_ns)
    pending = next((entry for entry in collectives if not entry["retired"]), None)
    return {
        "rank": rank,
        "host": socket.gethostname(),
        "answered": True,
        "step": step,
        "phase": phase_of(scopes),
        "scopes": scopes,
        "line": source_line(stack),
        "collectives": sum({_group(entry): entry["collective_seq_id"] for entry in collectives}.values()),
        "pending": pending
        and {
            "operation": pending["profiling_name"].partition(":")[2],
            "sizes": pending["input_sizes"],
            "group": _group(pending),
            "number": pending["collective_seq_id"],
        },
        "stack": stack,
    }


def phase_of(scopes: list[str]) -> str:
    return next((name for name in reversed(scopes) if name != "wait"), "start-up")


def _group(entry: dict[str, Any]) -> str:
    return f"{entry['profiling_name'].partition(':')[0]} {entry['pg_id']}"


def _recorded_collectives(since_ns: int) -> list[dict[str, Any]]:
    """This job's entries in the flight recorders, which also hold a sweep's earlier jobs."""
    c10d = torch._C._distributed_c10d
    dumps = [getattr(c10d, name, None) for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json")]
    if torch_npu := sys.modules.get("torch_npu._C"):  # never imported here, as that would initialise a device
        dumps.append(torch_npu._distributed_c10d._dump_hccl_trace_json)
    entries = [entry for dump in dumps if dump for entry in json.loads(dump()).get("entries", [])]
    return [
        entry for entry in entries if entry["time_created_ns"] >= since_ns and entry["process_group"][1] != SIDE_GROUP
    ]


FORMAT_VERSION = 1


def hang_report(ranks: Sequence[RankStatus]) -> dict[str, Any]:
    """The contents of `hang_report.json`."""
    kind, culprits, verdict = _find_culprits(ranks)
    numbers = [rank["rank"] for rank in culprits]
    return {"version": FORMAT_VERSION, "kind": kind, "culprits": numbers, "verdict": verdict, "ranks": list(ranks)}


def _find_culprits(ranks: Sequence[RankStatus]) -> tuple[str, list[RankStatus], str]:
    if silent := [rank for rank in ranks if not rank["answered"]]:
        if frozen := [rank for rank in silent if rank["stack"]]:
            verdict = f"{_who(frozen)} is stuck at {frozen[0]['line']}, holding the GIL, so it cannot tell its step."
            peers = [rank for rank in ranks if rank["answered"]]
            return (
                "stuck",
                silent,
                f"{verdict} {_who(peers)} is in phase {peers[0]['phase']} of step {peers[0]['step']}.",
            )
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

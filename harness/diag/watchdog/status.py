"""A rank's status during a hang. The watchdog's thread collects it while the training thread is stuck."""

import json
import re
import socket
import sys
import sysconfig
import threading
import traceback
from pathlib import Path
from typing import Any

import torch

from harness import trace
from harness.distributed import world
from harness.distributed.world import SIDE_GROUP

RankStatus = dict[str, Any]

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_HARNESS = str(Path(trace.__file__).parent)
_WRAPPERS = (trace.__file__, world.__file__)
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
    """This job's entries in torch's flight recorder, which also holds a sweep's earlier jobs. HCCL is not recorded."""
    entries = []
    for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        if dump := getattr(torch._C._distributed_c10d, name, None):
            entries += json.loads(dump()).get("entries", [])
    return [
        entry for entry in entries if entry["time_created_ns"] >= since_ns and entry["process_group"][1] != SIDE_GROUP
    ]

"""Reads `scope_stats.jsonl`: a tree of scopes per sampled step, and where a run failed. Imports no torch."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.errors import UserError
from harness.io.files import read_json_file, read_jsonl
from harness.io.run_folder import RankDir, RunFolder

FORMAT_VERSION = 1


@dataclass
class ScopeNode:
    """Totals over the calls of one scope at one path in a step. Live and peak bytes are the whole device's."""

    path: tuple[str, ...]
    site: str
    kind: str
    calls: int = 0
    total_ns: int = 0
    ops: int = 0
    allocated: int = 0
    live_at_exit: int = 0
    peak: int = 0
    own_peak: int = 0  # the highest level reached by its own allocations, not a child's
    rise: int = 0  # the largest (peak - live at entry) of any call
    children: dict[str, "ScopeNode"] = field(default_factory=dict)

    @property
    def label(self) -> str:
        """A module's name without its parent's."""
        return self.path[-1].removeprefix(f"{self.path[-2]}.") if len(self.path) > 1 else self.path[-1]

    @property
    def self_ns(self) -> int:
        return self.total_ns - sum(child.total_ns for child in self.children.values())

    def walk(self) -> Iterator["ScopeNode"]:
        yield self
        for child in self.children.values():
            yield from child.walk()


@dataclass
class StepSample:
    step: int
    root: ScopeNode
    base: int  # live when the step began: weights, optimiser state, frozen models
    timeline: list[tuple[int, int]]  # (ns, bytes live)
    phases: list[tuple[str, int, int]]  # (name, from ns, to ns)
    left_open: list[str]  # the scopes that were open when the process was killed

    @property
    def peak_scope(self) -> ScopeNode:
        """The innermost scope that was open at the peak."""
        return next(iter(self.highest(1)), self.root)

    def highest(self, count: int) -> list[ScopeNode]:
        """The `count` scopes with the highest `own_peak`."""
        allocating = [scope for scope in self.root.walk() if scope.own_peak]
        return sorted(allocating, key=lambda scope: -scope.own_peak)[:count]


@dataclass(frozen=True)
class ScopeStatsFile:
    header: dict[str, Any]
    samples: list[StepSample]
    failure: str | None  # a message that says where the run failed

    @property
    def out_of_memory(self) -> bool:
        return bool(self.header["death"] and self.header["death"]["out_of_memory"])


def load(folder: RankDir) -> ScopeStatsFile:
    header, *records = list(read_jsonl(folder.scope_stats, FORMAT_VERSION)) or [{}]
    if "capacity" not in header:
        raise UserError(f"{folder.scope_stats} lacks its header line. Restore it from a copy.")
    by_step: dict[int, list[dict[str, Any]]] = {}
    for record in records:
        if (record["phase"], record["depth"]) == ("begin", 0):
            by_step[record["step"]] = []  # a resume may sample a step again
        by_step[record["step"]].append(record)
    samples = [_sample(by_step[step]) for step in sorted(by_step)]
    return ScopeStatsFile(header, samples, _failure_message(header, samples, folder.last_scope))


def _sample(records: list[dict[str, Any]]) -> StepSample:
    # Bytes that were live from the start of the step, but were only discovered during it.
    found = next((record["found"] for record in reversed(records) if "found" in record), 0)
    previous = first = records[0]
    root = ScopeNode((first["name"],), first["site"], "scope")
    sample = StepSample(first["step"], root, first["live"] + found, [], [], [])
    opened: list[tuple[ScopeNode, dict[str, Any]]] = []

    def close(end: dict[str, Any], peak: int) -> None:
        scope, begin = opened.pop()
        scope.calls += 1
        scope.total_ns += end["t_ns"] - begin["t_ns"]
        scope.ops += end["ops"] - begin["ops"]
        scope.allocated += end["allocated"] - begin["allocated"]
        scope.live_at_exit = end["live"] + found
        scope.peak, scope.rise = max(scope.peak, peak + found), max(scope.rise, peak - begin["live"])
        if len(opened) == 1:
            sample.phases.append((scope.path[-1], begin["t_ns"], end["t_ns"]))

    for record in records:
        if record["t_ns"] != previous["t_ns"] and record["high"] > previous["live"]:
            innermost = opened[-1][0]
            innermost.own_peak = max(innermost.own_peak, record["high"] + found)
            sample.timeline.append(((previous["t_ns"] + record["t_ns"]) // 2, record["high"] + found))
        sample.timeline.append((record["t_ns"], record["live"] + found))
        if record["phase"] == "end":
            close(record, record["peak"])
        elif opened:
            parent, name = opened[-1][0], record["name"]
            child = parent.children.setdefault(name, ScopeNode((*parent.path, name), record["site"], record["kind"]))
            opened.append((child, record))
        else:
            opened.append((root, record))
        previous = record
    sample.left_open = list(opened[-1][0].path) if opened else []
    while opened:
        began = opened[-1][1]
        close(previous, max([began["live"], *(each["high"] for each in records if each["t_ns"] > began["t_ns"])]))
    return sample


def _failure_message(header: dict[str, Any], samples: list[StepSample], last_scope: Path) -> str | None:
    rank = header["rank"]
    if failure := header["death"]:
        how = "ran out of memory" if failure["out_of_memory"] else f"ended with {failure['error']}"
        return f"Rank {rank} {how} at step {failure['step']}, in {' > '.join(failure['scope'])}."
    if not last_scope.exists() or not last_scope.stat().st_size:
        return None
    last = read_json_file(last_scope, FORMAT_VERSION)
    scope = next((each.left_open for each in samples if each.step == last["step"]), None) or last["scope"]
    run = RunFolder.containing(last_scope)
    is_live = run is not None and run.read_metadata().get("status") == "running"
    killed = "It was killed there, possibly by the kernel's out-of-memory killer."
    state = "The run is still running." if is_live else killed
    return f"Rank {rank} was last seen at step {last['step']}, in {' > '.join(scope) or 'no scope'}. {state}"

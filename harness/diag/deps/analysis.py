"""Analyses `deps.json`: redundant edges, the critical path, and whether ranks' collectives match. Imports no torch."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from harness.errors import UserError
from harness.io.files import read_json_file
from harness.io.run_folder import DiagDir, RankDir

FORMAT_VERSION = 1

Pair = tuple[int, int]  # (pred, succ). Tasks are numbered as they ran, so pred < succ and there is no cycle.


@dataclass(frozen=True)
class CollectiveCheck:
    same: bool | None  # None: some rank left no record
    message: str


@dataclass(frozen=True)
class Graph:
    document: dict[str, Any]
    kinds: dict[Pair, set[str]]  # every edge, with its kinds of dependency
    reduced: set[Pair]
    critical_path: list[int]
    agreement: CollectiveCheck

    @property
    def tasks(self) -> list[dict[str, Any]]:
        return self.document["tasks"]

    def milliseconds(self, tasks: Iterable[int]) -> float:
        return sum(self.tasks[task]["dur_ns"] for task in tasks) / 1e6


def load(folder: RankDir) -> Graph:
    document = read_json_file(folder.deps, FORMAT_VERSION)
    kinds: dict[Pair, set[str]] = {}
    for edge in document["edges"]:
        if not 0 <= edge["pred"] < edge["succ"] < len(document["tasks"]):
            raise UserError(f"{folder.deps} has an invalid edge, {edge}. Record it again.")
        kinds.setdefault((edge["pred"], edge["succ"]), set()).add(edge["kind"])
    durations = [task["dur_ns"] for task in document["tasks"]]
    reduced = reduce_edges(len(durations), kinds)
    groups = document["collectives_by_ranks"] or _groups_from_files(DiagDir(folder.path.parent), document["step"])
    return Graph(document, kinds, reduced, critical_path(durations, reduced), agreement(groups, document["world_size"]))


def reduce_edges(tasks: int, pairs: Iterable[Pair]) -> set[Pair]:
    """The transitive reduction: drop each edge that a longer path implies."""
    preds = predecessors(tasks, pairs)
    last_use = {pred: task for task in range(tasks) for pred in preds[task]}
    ancestors: dict[int, int] = {}  # bit sets, kept only while a later task needs them
    kept = set()
    for task in range(tasks):
        reached = 0
        for pred in reversed(preds[task]):
            if not reached >> pred & 1:
                kept.add((pred, task))
                reached |= ancestors[pred] | 1 << pred
            if last_use[pred] == task:
                del ancestors[pred]
        if task in last_use:
            ancestors[task] = reached
    return kept


def critical_path(durations: Sequence[int], pairs: Iterable[Pair]) -> list[int]:
    """The longest chain by summed duration: what the step would take with unlimited parallelism."""
    finish: list[int] = []
    previous: list[int | None] = []
    for duration, preds in zip(durations, predecessors(len(durations), pairs), strict=True):
        latest = max(preds, key=finish.__getitem__, default=None)
        finish.append(duration + (0 if latest is None else finish[latest]))
        previous.append(latest)
    path, task = [], max(range(len(finish)), key=finish.__getitem__, default=None)
    while task is not None:
        path.append(task)
        task = previous[task]
    return path[::-1]


def predecessors(tasks: int, pairs: Iterable[Pair]) -> list[list[int]]:
    preds: list[list[int]] = [[] for _ in range(tasks)]
    for pred, succ in sorted(pairs):
        preds[succ].append(pred)
    return preds


def group_ranks(calls: Mapping[int, list[str] | None]) -> list[dict[str, Any]]:
    """Each distinct sequence of collectives once, with the ranks that issued it."""
    groups: dict[tuple[str, ...], list[int]] = {}
    for rank, sequence in calls.items():
        if sequence is not None:
            groups.setdefault(tuple(sequence), []).append(rank)
    return [{"ranks": ranks, "calls": list(sequence)} for sequence, ranks in groups.items()]


def agreement(groups: list[dict[str, Any]], ranks: int) -> CollectiveCheck:
    if len(groups) > 1:
        one, other = groups[:2]
        calls = itertools.zip_longest(one["calls"], other["calls"], fillvalue="nothing")
        position, (first, second) = next(
            (position, pair) for position, pair in enumerate(calls, start=1) if pair[0] != pair[1]
        )
        issued = f"rank {one['ranks'][0]} issued {first}, and rank {other['ranks'][0]} {second}"
        return CollectiveCheck(False, f"Ranks differ at collective {position}: {issued}.")
    if ranks == 1:
        return CollectiveCheck(True, "One rank: there are no collectives to compare.")
    if (recorded := len(groups[0]["ranks"]) if groups else 0) < ranks:
        return CollectiveCheck(
            None, f"Only {recorded} of {ranks} ranks recorded this step, so not all could be compared."
        )
    return CollectiveCheck(
        True, f"All {ranks} ranks issued the same {len(groups[0]['calls'])} collectives in the same order."
    )


def _groups_from_files(diag: DiagDir, step: int) -> list[dict[str, Any]]:
    """Read each rank's collectives from its file, if the step failed before the ranks could exchange them."""
    calls: dict[int, list[str] | None] = {}
    for rank, folder in diag.ranks().items():
        if folder.deps.exists() and (peer := read_json_file(folder.deps, FORMAT_VERSION))["step"] == step:
            calls[rank] = [collective["call"] for collective in peer["collectives"]]
    return group_ranks(calls)

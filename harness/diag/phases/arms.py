"""The two sides (arms) of an A/B comparison, and how their configs and environments differ."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.config.record import flattened
from harness.diag.phases.read import read_log
from harness.diag.phases.summary import Options, Summary, summarise
from harness.io.run_folder import RunFolder


@dataclass(frozen=True)
class TimedRun:
    """One run or log. A log outside a run's folder has neither metadata nor settings."""

    summary: Summary
    metadata: dict[str, Any]  # run.json
    settings: dict[str, Any]  # by dotted key

    @classmethod
    def load(cls, path: Path, options: Options) -> "TimedRun":
        summary = summarise(read_log(path), options)
        if (folder := RunFolder.containing(summary.log.path)) is None:
            return cls(summary, {}, {})
        return cls(summary, folder.read_metadata(), flattened(folder.read_settings()))


Arm = Sequence[TimedRun]

_UNSET: tuple[Any, ...] = (False, "local", None, [], {}, "auto", "adamw", "none")

# These must be equal in all runs. None means unknown, as for a log outside a run folder.
_CONDITIONS: dict[str, Callable[[TimedRun], Any]] = {
    "world size": lambda run: run.metadata.get("world_size", run.summary.facts["ranks"]),
    "set of ranks": lambda run: ", ".join(run.summary.series),
    "device": lambda run: _distinct(machine["device_name"] for machine in run.metadata.get("hardware", [])),
    "torch version": lambda run: run.metadata.get("versions", {}).get("torch"),
    "phase set": lambda run: _distinct(name for series in run.summary.series.values() for name in series.phases),
}


def objections(runs: Sequence[TimedRun]) -> Iterator[tuple[str, str]]:
    """Yields (reason, details) for each reason why the runs are not comparable."""
    logs = [run.summary.log for run in runs]
    for log in logs:
        if missing := [name for name, found in (("stamp", log.stamps), ("autoload record", log.autoload)) if not found]:
            yield " and ".join(f"no {name}" for name in missing), str(log.path)
    states = {frozenset(log.autoload.values()): " and ".join(log.autoload) for log in logs if log.autoload}
    if len(states) > 1:
        yield "autoload state differs", " against ".join(states.values())
    for name, read in _CONDITIONS.items():
        if len(values := dict.fromkeys(str(value) for value in map(read, runs) if value is not None)) > 1:
            yield f"{name} differs", " against ".join(values)


def differences(a: Arm, b: Arm) -> dict[str, dict[str, Any]]:
    """The config keys and commit (for bare logs, the stamp) that differ. Several values in one arm become a list."""
    recorded = all(run.metadata for run in (*a, *b))

    def described(run: TimedRun) -> dict[str, Any]:
        if recorded:
            return {**run.settings, "commit": run.metadata.get("commit")}
        return {"stamp": run.summary.facts["stamp"]}

    return differing_values([*map(described, a)], [*map(described, b)])


def differing_values(a: Sequence[dict[str, Any]], b: Sequence[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    arms, result = {"a": a, "b": b}, {}
    for key in dict.fromkeys(key for arm in arms.values() for each in arm for key in each):
        values = {
            name: list({repr(each.get(key)): each.get(key) for each in arm}.values()) for name, arm in arms.items()
        }
        # A run of an earlier version lacks the keys added since. Left unset, they are no difference.
        given = [each[key] for arm in arms.values() for each in arm if key in each]
        if len(given) < len(a) + len(b) and all(value in _UNSET for value in given):
            continue
        if values["a"] != values["b"] or len(values["a"]) > 1:
            result[key] = {name: found[0] if len(found) == 1 else found for name, found in values.items()}
    return result


def ran_one_after_the_other(a: Arm, b: Arm) -> bool:
    if min(len(a), len(b)) < 2 or not all("started" in run.metadata for run in (*a, *b)):
        return False
    order = sorted((run.metadata["started"], name) for name, arm in (("a", a), ("b", b)) for run in arm)
    return len(list(itertools.groupby(name for _, name in order))) == 2


def _distinct(values: Iterator[str]) -> str | None:
    return ", ".join(sorted(set(values))) or None

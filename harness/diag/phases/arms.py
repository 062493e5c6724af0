"""The runs or logs on the two sides of a comparison, and what differs between them besides speed."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.diag.files import flattened, read_settings
from harness.diag.phases.read import read_log
from harness.diag.phases.summary import Options, Summary, summarise
from harness.files import read_document


@dataclass(frozen=True)
class Trial:
    """One run or log. A log outside a run's folder has neither facts nor settings."""

    summary: Summary
    facts: dict[str, Any]  # run.json
    settings: dict[str, Any]  # by dotted key

    @classmethod
    def load(cls, path: Path, options: Options) -> "Trial":
        summary = summarise(read_log(path), options)
        path = summary.log.path.resolve()
        places = [path, *(folder.parent for folder in (path, *path.parents[:2]) if folder.name == "diag")]
        run = next((place for place in places if (place / "run.json").is_file()), None)
        if run is None:
            return cls(summary, {}, {})
        return cls(summary, read_document(run / "run.json"), flattened(read_settings(run)))


Arm = Sequence[Trial]

# What must be the same. None is unknown, as for a bare log.
_CONDITIONS: dict[str, Callable[[Trial], Any]] = {
    "world size": lambda trial: trial.facts.get("world_size", trial.summary.facts["ranks"]),
    "set of ranks": lambda trial: ", ".join(trial.summary.series),
    "device": lambda trial: _distinct(machine["device_name"] for machine in trial.facts.get("hardware", [])),
    "torch version": lambda trial: trial.facts.get("versions", {}).get("torch"),
    "phase set": lambda trial: _distinct(name for own in trial.summary.series.values() for name in own.phases),
}


def objections(trials: Sequence[Trial]) -> Iterator[tuple[str, str]]:
    """Each reason to refuse a verdict, with its evidence."""
    logs = [trial.summary.log for trial in trials]
    for log in logs:
        if lacks := [name for name, found in (("stamp", log.stamps), ("autoload record", log.autoload)) if not found]:
            yield " and ".join(f"no {name}" for name in lacks), str(log.path)
    states = {frozenset(log.autoload.values()): " and ".join(log.autoload) for log in logs if log.autoload}
    if len(states) > 1:
        yield "autoload state differs", " against ".join(states.values())
    for name, read in _CONDITIONS.items():
        if len(values := dict.fromkeys(str(value) for value in map(read, trials) if value is not None)) > 1:
            yield f"{name} differs", " against ".join(values)


def differences(a: Arm, b: Arm) -> dict[str, dict[str, Any]]:
    """Config keys and the commit, or for bare logs the stamp. An arm whose runs differ shows a list."""
    recorded = all(trial.facts for trial in (*a, *b))

    def described(trial: Trial) -> dict[str, Any]:
        if recorded:
            return {**trial.settings, "commit": trial.facts.get("commit")}
        return {"stamp": trial.summary.facts["stamp"]}

    arms = {"a": [*map(described, a)], "b": [*map(described, b)]}
    result = {}
    for key in dict.fromkeys(key for arm in arms.values() for each in arm for key in each):
        values = {
            name: list({repr(each.get(key)): each.get(key) for each in arm}.values()) for name, arm in arms.items()
        }
        if values["a"] != values["b"] or len(values["a"]) > 1:
            result[key] = {name: found[0] if len(found) == 1 else found for name, found in values.items()}
    return result


def ran_one_after_the_other(a: Arm, b: Arm) -> bool:
    if min(len(a), len(b)) < 2 or not all("started" in trial.facts for trial in (*a, *b)):
        return False
    order = sorted((trial.facts["started"], name) for name, arm in (("a", a), ("b", b)) for trial in arm)
    return len(list(itertools.groupby(name for _, name in order))) == 2


def _distinct(words: Iterator[str]) -> str | None:
    return ", ".join(sorted(set(words))) or None

"""Counts of what was kept, truncated and skipped while a store was built."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

_BROKEN_SHOWN = 3


@dataclass
class DatasetStats:
    examples: int = 0
    tokens: int = 0
    targets: int = 0
    truncated: int = 0  # examples
    split: int = 0  # documents that became several windows
    formats: Counter[str] = field(default_factory=Counter)  # records of each format
    skipped: Counter[str] = field(default_factory=Counter)  # by reason
    notes: Counter[str] = field(default_factory=Counter)  # records that deserve a warning, by kind
    broken: list[tuple[int, int, str]] = field(default_factory=list)  # the first few: source, line, problem

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        counters: dict[str, Any] = {name: Counter(saved[name]) for name in ("formats", "skipped", "notes")}
        return cls(**saved | counters)

    def skip_broken(self, source: int, line: int, problem: str) -> None:
        self.skipped["broken"] += 1
        if len(self.broken) < _BROKEN_SHOWN:
            self.broken.append((source, line, problem))

    def add(self, other: Self) -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)
        del self.broken[_BROKEN_SHOWN:]

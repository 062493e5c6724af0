"""The token store on disk: flat arrays that grow one shard at a time, and a manifest with their checksums and counts.

The manifest is replaced atomically after each shard and holds every array's size and checksum so far. Bytes
beyond those sizes are truncated when a build resumes. A store is read only once its manifest says `complete`.
"""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from harness.data.examples import Document
from harness.data.text.chat import ChatReport
from harness.io.digests import file_digest, value_digest
from harness.io.files import write_atomic

VERSION = 1
_MANIFEST = "manifest.json"
_STATS = "tally"  # the key of the stats in format version 1
_ARRAYS = {
    "ids": "<u4",  # per token
    "targets": "?",  # per token
    "ends": "<i8",  # per document: its end offset in `ids`
    "opens_group": "?",  # per example: false if it must stay in the same split as the one before
}
_COUNTED_AT_ONCE = 4096  # documents; NumPy widens each mask to 8 bytes a token
_BROKEN_SHOWN = 3
_MAX_FIELDS = 100


@dataclass
class DatasetStats:
    """What was kept, truncated and skipped."""

    examples: int = 0
    tokens: int = 0
    targets: int = 0
    truncated: int = 0  # examples
    split: int = 0  # documents that became several windows
    checked: int = 0  # examples whose contexts were compared with a server's, token by token
    formats: Counter[str] = field(default_factory=Counter)  # records of each format
    skipped: Counter[str] = field(default_factory=Counter)  # by reason
    notes: Counter[str] = field(default_factory=Counter)  # records that deserve a warning, by kind
    left_out: Counter[str] = field(default_factory=Counter)  # records, by the kind of text that the template omits
    unread: Counter[str] = field(default_factory=Counter)  # records, by field
    untrained: Counter[str] = field(default_factory=Counter)  # replies, by reason
    stops: Counter[str] = field(default_factory=Counter)  # records, by the stop token that is a target; "" for none
    broken: list[tuple[int, int, str]] = field(default_factory=list)  # the first few: source, line, problem

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        values: dict[str, Any] = {name: Counter(value) for name, value in saved.items() if isinstance(value, dict)}
        return cls(**saved | values)

    @classmethod
    def total(cls, parts: Iterable[Self]) -> Self:
        result = cls()
        for part in parts:
            result.add(part)
        return result

    def count(self, report: ChatReport) -> None:
        for name, found in vars(report).items():
            if found:
                getattr(self, name).update(found)

    def skip_broken(self, source: int, line: int, problem: str) -> None:
        self.skipped["broken"] += 1
        if len(self.broken) < _BROKEN_SHOWN:
            self.broken.append((source, line, problem))

    def add(self, other: Self) -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)
        del self.broken[_BROKEN_SHOWN:]
        for name, _ in self.unread.most_common()[_MAX_FIELDS:]:  # some files use their data as keys
            self.unread["other fields"] += self.unread.pop(name) if name != "other fields" else 0


@dataclass(frozen=True)
class Shard:
    arrays: dict[str, NDArray[Any]]  # `ends` counts from the shard's own start
    stats: DatasetStats

    @classmethod
    def of(cls, examples: Sequence[Sequence[Document]], opens_group: list[bool], stats: DatasetStats) -> Self:
        documents = [document for example in examples for document in example]
        lengths = np.array([len(document.ids) for document in documents], np.int64)
        ids = np.concatenate([np.empty(0, np.uint32), *(document.ids for document in documents)])
        targets = np.concatenate([np.empty(0, np.bool_), *(document.targets for document in documents)])
        ends = lengths.cumsum()
        stats.examples, stats.tokens = len(examples), len(ids)
        stats.targets = int(targets.sum() - targets[ends - lengths].sum())
        return cls({"ids": ids, "targets": targets, "ends": ends, "opens_group": np.array(opens_group)}, stats)


@dataclass
class Manifest:
    version: int = VERSION
    complete: bool = False
    shards: int = 0
    bytes_read: int = 0  # of the sources, so that waiting processes can show progress too
    sizes: dict[str, int] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    stats: DatasetStats = field(default_factory=DatasetStats)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Returns an empty manifest if the file is missing or damaged."""
        try:
            saved = json.loads((folder / _MANIFEST).read_bytes())
        except (FileNotFoundError, ValueError):
            return cls()
        if not isinstance(saved, dict) or saved.pop("checksum", None) != value_digest(saved):
            return cls()
        stats = DatasetStats.from_json(saved.pop(_STATS))
        return cls(**saved, stats=stats)

    def write(self, folder: Path) -> None:
        content = dict(vars(self))
        content[_STATS] = vars(content.pop("stats"))
        signed = {**content, "checksum": value_digest(content)}
        write_atomic(folder / _MANIFEST, json.dumps(signed, indent=1).encode())


class StoreWriter:
    """Resumes an unfinished store, or starts a new one. The caller holds the store's lock."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.manifest = Manifest.read(folder)
        if self.manifest.complete or not self._resume():
            self.reset()

    def append(self, shard: Shard, bytes_read: int) -> None:
        manifest = self.manifest
        arrays = {**shard.arrays, "ends": shard.arrays["ends"] + manifest.stats.tokens}
        for name, dtype in _ARRAYS.items():
            content = arrays[name].astype(dtype, copy=False).tobytes()
            with _array_path(self._folder, name).open("ab") as file:
                file.write(content)
                manifest.sizes[name] = file.tell()
            self._hashes[name].update(content)
            manifest.digests[name] = self._hashes[name].hexdigest()
        manifest.shards += 1
        manifest.bytes_read = bytes_read
        manifest.stats.add(shard.stats)
        manifest.write(self._folder)

    def finish(self) -> None:
        self.manifest.complete = True
        self.manifest.write(self._folder)

    def reset(self) -> None:
        self._folder.mkdir(exist_ok=True)
        # Unlinked, not overwritten: a running job may have the old files mapped.
        for path in (self._folder / _MANIFEST, *(_array_path(self._folder, name) for name in _ARRAYS)):
            path.unlink(missing_ok=True)
        self.manifest = Manifest()
        self._hashes = {name: hashlib.sha256() for name in _ARRAYS}

    def _resume(self) -> bool:
        self._hashes = {}
        for name, size in self.manifest.sizes.items():
            path = _array_path(self._folder, name)
            if not path.is_file():
                return False
            os.truncate(path, size)
            with path.open("rb") as file:
                self._hashes[name] = hashlib.file_digest(file, "sha256")
        digests = {name: running.hexdigest() for name, running in self._hashes.items()}
        return self.manifest.shards > 0 and digests == self.manifest.digests


class Store:
    """A finished store, mapped into memory."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        self._ids, self._targets, self._ends, self.opens_group = (
            np.asarray(np.memmap(_array_path(folder, name), dtype, mode="r")) for name, dtype in _ARRAYS.items()
        )
        self.documents_per_example = len(self._ends) // len(self)

    @classmethod
    def open(cls, folder: Path, cache_root: Path) -> Self | None:
        """None if the store is absent, unfinished or damaged."""
        manifest = Manifest.read(folder)
        if not manifest.complete:
            return None
        try:
            digests = {name: file_digest(_array_path(folder, name), cache_root) for name in _ARRAYS}
            return cls(folder, manifest) if digests == manifest.digests else None
        except FileNotFoundError:
            return None

    def __len__(self) -> int:
        return len(self.opens_group)

    def lengths(self) -> NDArray[np.int64]:
        """The number of tokens in each example."""
        return np.diff(self._ends[self.documents_per_example - 1 :: self.documents_per_example], prepend=0)

    def target_counts(self) -> NDArray[np.int64]:
        """The number of targets in each example. A document's first token is none, since nothing predicts it."""
        starts = np.concatenate([[0], self._ends[:-1]])
        blocks = range(0, len(starts), _COUNTED_AT_ONCE)
        counts = np.concatenate([self._count_targets(starts[at : at + _COUNTED_AT_ONCE], at) for at in blocks])
        return (counts - self._targets[starts]).reshape(len(self), -1).sum(axis=1)

    def _count_targets(self, starts: NDArray[np.int64], first: int) -> NDArray[np.int64]:
        targets = self._targets[starts[0] : self._ends[first + len(starts) - 1]]
        return np.add.reduceat(targets, starts - starts[0], dtype=np.int64)

    def documents(self, index: int) -> tuple[Document, ...]:
        first = index * self.documents_per_example
        return tuple(self._document(number) for number in range(first, first + self.documents_per_example))

    def _document(self, number: int) -> Document:
        tokens = slice(self._ends[number - 1] if number else 0, self._ends[number])
        return Document(self._ids[tokens].astype(np.int64), self._targets[tokens].copy())


def _array_path(folder: Path, name: str) -> Path:
    return folder / f"{name}.bin"

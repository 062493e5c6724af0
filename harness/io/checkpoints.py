"""Checkpoints on disk: which exist, which are intact, and which are kept.

A checkpoint is written under a hidden name and renamed once its manifest is in place, so a kill leaves no partial one.
"""

import json
import os
import re
import shutil
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from harness.errors import UserError

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
UNREPORTED = "unreported"  # in a manifest: the record of a step that the run's logs lack
STABLE = "stable"  # in a manifest: true for the last step before the decay of optim.schedule=wsd
_RESCUED = "rescued-checkpoints"
_NAME = re.compile(r"step-(\d+)")
_CHUNK_BYTES = 1 << 22


class DamagedCheckpointError(Exception):
    pass


@dataclass(frozen=True, order=True)
class Checkpoint:
    step: int
    path: Path

    @classmethod
    def at(cls, path: Path) -> "Checkpoint | None":
        named = _NAME.fullmatch(path.name)
        return cls(int(named[1]), path) if named and path.is_dir() else None

    def manifest(self) -> dict[str, Any]:
        try:
            manifest = json.loads((self.path / MANIFEST).read_text(encoding="utf-8"))
            version, checksum = manifest["version"], manifest.pop("crc32")
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise DamagedCheckpointError(f"{MANIFEST} cannot be read") from error
        if checksum != _checksum(manifest):
            raise DamagedCheckpointError(f"{MANIFEST} has changed since it was written")
        if version != FORMAT_VERSION:
            raise UserError(f"{self.path} has format version {version}. Use the Lockstep that wrote it.")
        return manifest

    @property
    def is_stable(self) -> bool:
        try:
            return bool(self.manifest().get(STABLE))
        except DamagedCheckpointError:
            return False

    def damage(self, part: int = 0, parts: int = 1) -> str | None:
        """What is wrong with it, if anything. Ranks share the reading by each checking a part of the files."""
        try:
            for name, written in list(self.manifest()["files"].items())[part::parts]:
                if not (self.path / name).is_file():
                    return f"{name} is missing"
                if describe_file(self.path / name) != written:
                    return f"{name} has changed since it was written"
        except DamagedCheckpointError as error:
            return str(error)
        return None


@dataclass(frozen=True)
class CheckpointDir:
    path: Path

    def checkpoints(self) -> list[Checkpoint]:
        """Newest first."""
        return sorted(filter(None, map(Checkpoint.at, self.path.glob("step-*"))), reverse=True)

    @property
    def initial(self) -> Path:
        """The run's own copy of what `init_from` named."""
        return self.path / "initial"

    def last_stable(self) -> Checkpoint | None:
        return next((each for each in self.checkpoints() if each.is_stable), None)

    def partial(self, step: int) -> Path:
        return self.path / f".step-{step}.partial"

    def publish(self, step: int, files: Mapping[str, Any], metadata: Mapping[str, Any]) -> Checkpoint:
        partial, manifest = self.partial(step), {"version": FORMAT_VERSION, **metadata, "files": files}
        with (partial / MANIFEST).open("w", encoding="utf-8") as file:
            json.dump({**manifest, "crc32": _checksum(manifest)}, file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        published = partial.rename(self.path / f"step-{step:06}")
        _sync_folder(self.path)  # before an older one is deleted
        return Checkpoint(step, published)

    def prune(self, keep: int, metric: str, higher_is_better: bool) -> None:
        checkpoints = self.checkpoints()
        best = _best(checkpoints, metric, higher_is_better) or _best(checkpoints, "eval/loss", higher_is_better=False)
        kept = (best, self.last_stable())
        for checkpoint in checkpoints[keep:]:
            if checkpoint not in kept:
                _remove(checkpoint.path.rename(self.partial(checkpoint.step)))

    def set_aside(self, checkpoint: Checkpoint, reason: Literal["damaged", "superseded"]) -> None:
        """Renamed, so that the step can be saved again, but not deleted: someone may want to salvage it."""
        earlier = len(list(self.path.glob(f"{reason}-{checkpoint.path.name}*")))
        checkpoint.path.rename(self.path / f"{reason}-{checkpoint.path.name}{f'-{earlier}' if earlier else ''}")

    def discard_partials(self) -> None:
        """Also links whose target has been deleted, which would be in the way of that step's next save."""
        for path in [
            *self.path.glob(".step-*.partial"),
            *(each for each in self.path.glob("step-*") if not each.exists()),
        ]:
            _remove(path)

    def spare(self, cache_root: Path, attempt: str) -> "CheckpointDir":
        """Where a checkpoint goes that does not fit here. `attempt` is new for each launch."""
        return CheckpointDir(cache_root.absolute() / _RESCUED / f"{self.path.parent.name}-{attempt}")

    def link(self, rescued: Checkpoint) -> None:
        self.path.mkdir(exist_ok=True)
        (self.path / rescued.path.name).symlink_to(rescued.path)

    def discard_rescued(self) -> None:
        for checkpoint in self.checkpoints():
            if _is_rescued(checkpoint.path):
                _remove(checkpoint.path)


def describe_file(path: Path) -> dict[str, int]:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
        return {"bytes": file.tell(), "crc32": checksum}


def _is_rescued(path: Path) -> bool:
    return path.is_symlink() and path.readlink().parent.parent.name == _RESCUED


def _remove(path: Path) -> None:
    """Of a link that the user made, only the link."""
    if path.exists() and (_is_rescued(path) or not path.is_symlink()):
        shutil.rmtree(target := path.resolve())
        if _is_rescued(path) and not any(target.parent.iterdir()):
            target.parent.rmdir()
    path.unlink(missing_ok=True)


def _best(checkpoints: list[Checkpoint], metric: str, higher_is_better: bool) -> Checkpoint | None:
    scored = []
    for checkpoint in checkpoints:
        try:
            value = checkpoint.manifest()["evaluation"].get(metric)
        except DamagedCheckpointError:
            continue  # it cannot be loaded, so it is not the best
        if value is not None:
            scored.append((value if higher_is_better else -value, checkpoint))
    return max(scored)[1] if scored else None


def _checksum(manifest: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

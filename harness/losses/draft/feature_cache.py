"""Caches the target's hidden states on disk, so that later epochs and other jobs need not run the target.

An entry is written when its example is first used, and is valid only if its checksum matches. A missing, partial or
damaged one is recomputed, so ranks and jobs can share a file without a lock.
"""

import mmap
import os
import shutil
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from harness.data.batch import Span
from harness.data.examples import Dataset, TextExample
from harness.errors import UserError

FORMAT_VERSION = 1
_CHECKSUM_BYTES = 8  # CRC-32 plus one, so that a fresh file's zeros match nothing


class FeatureFile:
    """One split. Each example's entry is its checksum, then its [tokens, width] features."""

    def __init__(self, path: Path, dataset: Dataset[TextExample], width: int, dtype: torch.dtype) -> None:
        self._path, self._width, self._dtype = path, width, dtype
        order = np.argsort(dataset.indices)
        self._indices = dataset.indices[order]
        sizes = _CHECKSUM_BYTES + dataset.lengths[order] * width * dtype.itemsize
        self._offsets = np.concatenate([[0], np.cumsum(sizes)])
        self.size = int(self._offsets[-1])

    @property
    def bytes_to_reserve(self) -> int:
        return max(0, self.size - (self._path.stat().st_size if self._path.exists() else 0))

    def allocate(self) -> None:
        """Allocates the whole file, so that a full disk fails now and not in mid-run."""
        if self.bytes_to_reserve:
            with os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, self.size)
                file.truncate(self.size)

    def open(self) -> None:
        """The mapping outlives the file, so what is stored stays readable if the cache is deleted."""
        if self.size:
            with self._path.open("rb") as file:
                self._map = mmap.mmap(file.fileno(), self.size, access=mmap.ACCESS_READ)

    def read(self, indices: Sequence[int], spans: Sequence[Span], rows: int) -> Tensor | None:
        """[rows, width] with zeros for padding, or None unless every example is there."""
        features = torch.zeros(rows, self._width, dtype=self._dtype)
        for index, span in zip(indices, spans, strict=True):
            start, copy = self._start(index), _as_bytes(features[span.where])
            checksum = self._map[start : start + _CHECKSUM_BYTES]
            if not any(checksum):
                return None
            copy[:] = np.frombuffer(self._map, np.uint8, len(copy), start + _CHECKSUM_BYTES)
            if checksum != _checksum(copy):
                return None
        return features

    def write(self, indices: Sequence[int], spans: Sequence[Span], features: Tensor) -> None:
        """Raises `OSError` if the file is read-only or has been deleted."""
        on_host = features.to("cpu", self._dtype)
        with self._path.open("r+b") as file:  # not through mmap, which flushes whole pages over other nodes' writes
            for index, span in zip(indices, spans, strict=True):
                entry = _as_bytes(on_host[span.where])
                file.seek(self._start(index))
                file.write(_checksum(entry))
                file.write(entry.data)

    def _start(self, index: int) -> int:
        return int(self._offsets[np.searchsorted(self._indices, index)])


def reserve(folder: Path, files: Sequence[FeatureFile]) -> None:
    """Allocates and opens the files. Those that exist already need no write access."""
    if any(file.bytes_to_reserve for file in files):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            needed, free = sum(file.bytes_to_reserve for file in files), shutil.disk_usage(folder).free
            if needed > free:
                raise UserError(
                    f"The feature cache needs {needed / 1e9:,.1f} GB, but {folder} has {free / 1e9:,.1f} GB free. "
                    "Set data.cache_dir to a larger disk, read fewer target layers, or set loss.feature_cache=false."
                )
            for file in files:
                file.allocate()
    for file in files:
        file.open()


def _as_bytes(features: Tensor) -> np.ndarray:
    return features.view(torch.uint8).numpy().reshape(-1)


def _checksum(entry: np.ndarray) -> bytes:
    return (zlib.crc32(entry.data) + 1).to_bytes(_CHECKSUM_BYTES, "little")

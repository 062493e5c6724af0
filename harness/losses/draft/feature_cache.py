"""Caches the target's hidden states on disk, so that later epochs and other jobs need not run the target.

An entry is written when its example is first used, and is valid only if its checksum matches. A missing, partial or
damaged one is recomputed, so ranks and jobs can share a file without a lock.
"""

import mmap
import os
import shutil
import zlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from harness.data.batch import Span
from harness.data.examples import Dataset, TextExample
from harness.distributed.staging import HostCopy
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

    def holds(self, indices: Sequence[int]) -> bool:
        """Whether every example has been written. `read` may still find one damaged."""
        return all(any(self._stored_checksum(self._start(index))) for index in indices)

    def read(self, indices: Sequence[int], spans: Sequence[Span], rows: int, *, pinned: bool) -> Tensor | None:
        """[rows, width] with zeros for padding, or None unless every example is there."""
        if not self.holds(indices):
            return None
        features = torch.zeros(rows, self._width, dtype=self._dtype, pin_memory=pinned)
        for start, span in zip(map(self._start, indices), spans, strict=True):
            copy = _as_bytes(features[span.where])
            copy[:] = np.frombuffer(self._map, np.uint8, len(copy), start + _CHECKSUM_BYTES)
            if self._stored_checksum(start) != _checksum(copy):
                return None
        return features

    def write(self, indices: Sequence[int], spans: Sequence[Span], features: Tensor) -> None:
        """`features` is on the host. Raises `OSError` if the file is read-only or has been deleted."""
        on_host = features.to(self._dtype)
        with self._path.open("r+b") as file:  # not through mmap, which flushes whole pages over other nodes' writes
            for index, span in zip(indices, spans, strict=True):
                entry = _as_bytes(on_host[span.where])
                file.seek(self._start(index))
                file.write(_checksum(entry))
                file.write(entry.data)

    def _stored_checksum(self, start: int) -> bytes:
        return self._map[start : start + _CHECKSUM_BYTES]

    def _start(self, index: int) -> int:
        return int(self._offsets[np.searchsorted(self._indices, index)])


class FeatureRequest(NamedTuple):
    """One micro-batch."""

    training: bool
    indices: tuple[int, ...]
    spans: tuple[Span, ...]
    rows: int


class FeatureCache:
    """Reads and writes on one background thread.

    Reads run one micro-batch ahead. Each queues behind the earlier writes, so those cannot pile up in memory.
    """

    def __init__(
        self, files: Mapping[bool, FeatureFile], device: torch.device, report: Callable[[Exception], None]
    ) -> None:
        """`files` are by `training`. `report` gets the error that ends the writing, on the background thread."""
        self._files, self._device, self._report = files, device, report
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="feature-cache")  # joined at exit
        self._expected: deque[FeatureRequest] = deque()
        self._ahead: Future[Tensor | None] | None = None  # the read of the first expected request
        self._stores = True

    def expect(self, request: FeatureRequest) -> None:
        """Announce the calls of `read`, in order."""
        self._expected.append(request)
        if self._ahead is None:
            self._ahead = self._thread.submit(self._read, request)

    def holds(self, request: FeatureRequest) -> bool:
        """Any thread may ask."""
        return self._files[request.training].holds(request.indices)

    def read(self, request: FeatureRequest) -> Tensor | None:
        """On the host, or None unless every example is there."""
        if self._ahead and self._expected.popleft() == request:
            future = self._ahead
        else:
            self._expected.clear()
            future = self._thread.submit(self._read, request)
        self._ahead = self._thread.submit(self._read, self._expected[0]) if self._expected else None
        return future.result()

    def write(self, request: FeatureRequest, features: Tensor) -> None:
        """Returns at once, so `features` must not be changed in place."""
        if self._stores:
            self._thread.submit(self._write, request, HostCopy([features], self._device))

    def _read(self, request: FeatureRequest) -> Tensor | None:
        if pinned := self._device.type != "cpu":
            torch.accelerator.set_device_index(self._device.index)  # or pinning would initialise device 0
        return self._files[request.training].read(request.indices, request.spans, request.rows, pinned=pinned)

    def _write(self, request: FeatureRequest, copy: HostCopy) -> None:
        if not self._stores:
            return
        try:
            self._files[request.training].write(request.indices, request.spans, *copy.run())
        except Exception as error:  # nobody waits for this call, and training can do without it
            self._stores = False
            self._report(error)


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

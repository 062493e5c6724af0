"""Memory meters: the allocator's statistics on an accelerator, and the sizes of tensor storages on a CPU."""

import gc
import os
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, UntypedStorage

from harness.diag.operators import OperatorCall, tensors_in

_LIFT_FRESH = "aten.lift_fresh.default"  # torch.tensor() allocates first, then passes the new tensor as an input


class MemoryReading(NamedTuple):
    allocated: int  # cumulative
    live: int
    peak: int  # since the previous reading


class Meter(Protocol):
    source: str
    capacity: int
    found: int  # bytes that were live before the step, but were only discovered during it

    def measuring(self) -> AbstractContextManager[Any]: ...

    def count(self, call: OperatorCall) -> None: ...

    def read(self) -> MemoryReading: ...


def meter_for(device: torch.device) -> Meter:
    return StorageMeter(device) if device.type == "cpu" else AllocatorMeter(device)


class AllocatorMeter:
    """Reads the allocator's counters, which include operators' scratch memory. It does not synchronise."""

    source, found = "allocator", 0

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.capacity = torch.get_device_module(device).get_device_properties(device).total_memory

    def measuring(self) -> AbstractContextManager[Any]:
        torch.accelerator.reset_peak_memory_stats(self._device)
        return nullcontext()

    def count(self, call: OperatorCall) -> None:
        """Nothing to do: the allocator counts by itself."""

    def read(self) -> MemoryReading:
        stats = torch.accelerator.memory_stats(self._device)
        torch.accelerator.reset_peak_memory_stats(self._device)
        return MemoryReading(
            *(stats.get(f"allocated_bytes.all.{name}", 0) for name in ("allocated", "current", "peak"))
        )


class StorageMeter:
    """Counts every tensor, including those made before the step, but not scratch memory inside an operator."""

    source = "tensors"

    def __init__(self, device: torch.device) -> None:
        self.capacity, self.found = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), 0
        self._device = device
        self._allocated = self._live = self._peak = 0
        self._held: dict[int, tuple[int, weakref.ref[UntypedStorage]]] = {}
        self._discovered: dict[int, int] = {}
        self._freed: deque[int] = deque()  # any thread may free a storage

    @contextmanager
    def measuring(self) -> Iterator[None]:
        self._peak = self._live = sum(map(self._update_size, self._storages(_all_tensors())))
        resize = UntypedStorage.resize_

        def counted_resize(storage: UntypedStorage, size: int) -> Any:
            if storage.device != self._device:
                return resize(storage, size)
            self._discover(storage)
            result = resize(storage, size)
            self._allocate(storage)
            return result

        # FSDP frees a gathered weight with resize_, which bypasses the dispatcher.
        UntypedStorage.resize_ = counted_resize  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            del UntypedStorage.resize_  # restores the inherited method
            self._held.clear()

    def count(self, call: OperatorCall) -> None:
        self._apply_frees()
        if str(call.operator) != _LIFT_FRESH:
            for storage in self._storages([call.args, list(call.kwargs.values())]):
                self._discover(storage)
        for storage in self._storages(call.result):
            self._allocate(storage)

    def read(self) -> MemoryReading:
        self._apply_frees()
        reading, self._peak = MemoryReading(self._allocated, self._live, self._peak), self._live
        return reading

    def _storages(self, value: Any) -> Iterator[UntypedStorage]:
        return (tensor.untyped_storage() for tensor in tensors_in(value) if tensor.device == self._device)

    def _discover(self, storage: UntypedStorage) -> None:
        """Count an unseen input, such as a DDP bucket, as live from the start. Undone if it is freed in the step."""
        self._apply_frees()
        if storage._cdata not in self._held:
            self._discovered[storage._cdata] = size = self._update_size(storage)
            self.found += size

    def _allocate(self, storage: UntypedStorage) -> None:
        growth = self._update_size(storage)
        self._allocated += max(growth, 0)
        self._live += growth
        self._peak = max(self._peak, self._live)

    def _update_size(self, storage: UntypedStorage) -> int:
        key, size, freed = storage._cdata, storage.nbytes(), self._freed
        before, reference = self._held.get(key) or (0, weakref.ref(storage, lambda _: freed.append(key)))
        self._held[key] = size, reference
        return size - before

    def _apply_frees(self) -> None:
        while self._freed:
            key = self._freed.popleft()
            never_counted = self._discovered.pop(key, 0)
            self.found -= never_counted
            self._live -= self._held.pop(key)[0] - never_counted


def _all_tensors() -> list[Tensor]:
    frozen = gc.get_freeze_count() and not gc.isenabled()  # by `SyncedGc`, which unfreezes when the job ends
    gc.unfreeze()  # gc.get_objects() leaves out frozen objects
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), Tensor)]
    if frozen:
        gc.freeze()
    return tensors

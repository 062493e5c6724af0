"""Two ways to count bytes: the accelerator's own allocator, or on a CPU the storages that operators make."""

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

_ADOPTS_NEW_DATA = "aten.lift_fresh.default"  # torch.tensor() allocates first, and shows us the result as an input


class Reading(NamedTuple):
    allocated: int  # only ever grows
    live: int
    peak: int  # since the previous reading


class Meter(Protocol):
    source: str
    capacity: int
    found: int  # bytes that were live all along, but came to light only during the step

    def measuring(self) -> AbstractContextManager[Any]: ...

    def count(self, call: OperatorCall) -> None: ...

    def read(self) -> Reading: ...


def meter_for(device: torch.device) -> Meter:
    return StorageMeter(device) if device.type == "cpu" else AllocatorMeter(device)


class AllocatorMeter:
    """It sees an operator's scratch space too, and waits for no kernel."""

    source, found = "allocator", 0

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.capacity = torch.get_device_module(device).get_device_properties(device).total_memory

    def measuring(self) -> AbstractContextManager[Any]:
        torch.accelerator.reset_peak_memory_stats(self._device)
        return nullcontext()

    def count(self, call: OperatorCall) -> None:
        """The allocator has."""

    def read(self) -> Reading:
        stats = torch.accelerator.memory_stats(self._device)
        torch.accelerator.reset_peak_memory_stats(self._device)
        return Reading(*(stats.get(f"allocated_bytes.all.{name}", 0) for name in ("allocated", "current", "peak")))


class StorageMeter:
    """Exact for tensors, older ones included, but blind to the scratch space inside an operator."""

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
        self._peak = self._live = sum(map(self._growth, self._storages(_all_tensors())))
        resize = UntypedStorage.resize_

        def counted_resize(storage: UntypedStorage, size: int) -> Any:
            if storage.device != self._device:
                return resize(storage, size)
            self._discover(storage)
            result = resize(storage, size)
            self._allocate(storage)
            return result

        # FSDP frees a gathered weight this way, which is no operator.
        UntypedStorage.resize_ = counted_resize  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            del UntypedStorage.resize_  # its base class has the original
            self._held.clear()

    def count(self, call: OperatorCall) -> None:
        self._settle()
        if str(call.operator) != _ADOPTS_NEW_DATA:
            for storage in self._storages([call.args, list(call.kwargs.values())]):
                self._discover(storage)
        for storage in self._storages(call.result):
            self._allocate(storage)

    def read(self) -> Reading:
        self._settle()
        reading, self._peak = Reading(self._allocated, self._live, self._peak), self._live
        return reading

    def _storages(self, value: Any) -> Iterator[UntypedStorage]:
        return (tensor.untyped_storage() for tensor in tensors_in(value) if tensor.device == self._device)

    def _discover(self, storage: UntypedStorage) -> None:
        """Such as a DDP bucket, which no Python object refers to. If it is freed, it was a collective's scratch."""
        self._settle()
        if storage._cdata not in self._held:
            self._discovered[storage._cdata] = size = self._growth(storage)
            self.found += size

    def _allocate(self, storage: UntypedStorage) -> None:
        growth = self._growth(storage)
        self._allocated += max(growth, 0)
        self._live += growth
        self._peak = max(self._peak, self._live)

    def _growth(self, storage: UntypedStorage) -> int:
        key, size, freed = storage._cdata, storage.nbytes(), self._freed
        before, reference = self._held.get(key) or (0, weakref.ref(storage, lambda _: freed.append(key)))
        self._held[key] = size, reference
        return size - before

    def _settle(self) -> None:
        while self._freed:
            key = self._freed.popleft()
            never_counted = self._discovered.pop(key, 0)
            self.found -= never_counted
            self._live -= self._held.pop(key)[0] - never_counted


def _all_tensors() -> list[Tensor]:
    frozen = gc.get_freeze_count()
    gc.unfreeze()  # the collector does not list frozen objects
    gc.collect()
    tensors = [thing for thing in gc.get_objects() if issubclass(type(thing), Tensor)]
    if frozen:
        gc.freeze()
    return tensors

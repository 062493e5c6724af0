"""The peak of all live tensors, and what they are.

torch's `MemTracker` refuses a module that is called twice in a step, and knows no frozen target.
"""

import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from harness.diag.operators import tensors_in

PARTS = ("weights", "gradients", "optimiser", "frozen_target", "activations", "temporaries", "gather_buffers")
_FSDP_DEPTH = 8  # frames above the allocating operator


@dataclass(eq=False)
class _Allocation:
    part: str
    size: int = 0


class MemoryTracker:
    def __init__(self) -> None:
        self.default_part = "temporaries"  # of new tensors
        self._live: dict[int, _Allocation] = {}  # by storage
        self._events: list[tuple[_Allocation, int]] = []  # each change of a block's size
        self._watched_from = 0

    @contextmanager
    def tracking_resizes(self) -> Iterator[None]:
        """FSDP frees and refills a gathered weight by resizing its storage, which is no operator."""
        resize = torch.UntypedStorage.resize_

        def tracked(storage: torch.UntypedStorage, size: int) -> Any:
            if block := self._live.get(id(storage)):
                self._resize(block, size)
            return resize(storage, size)

        with patch.object(torch.UntypedStorage, "resize_", tracked):
            yield

    def track(self, result: Any) -> None:
        for tensor in tensors_in(result, fake=True):
            if id(storage := tensor.untyped_storage()) not in self._live:
                part = "gather_buffers" if _in_fsdp() else self.default_part
                self._live[id(storage)] = block = _Allocation(part)
                weakref.finalize(storage, self._free, id(storage))
                self._resize(block, storage.nbytes())

    def label(self, tensors: Iterable[Tensor | None], part: str) -> None:
        """It applies to their whole lives, the past included."""
        self.track(tensors := list(tensors))
        for tensor in tensors_in(tensors, fake=True):
            self._live[id(tensor.untyped_storage())].part = part

    def relabel(self, old: str, new: str) -> None:
        """Of all that are alive."""
        for block in self._live.values():
            block.part = new if block.part == old else block.part

    def reset_peak(self) -> None:
        self._watched_from = len(self._events)

    def peak(self) -> dict[str, int]:
        """Bytes by part, at the moment when their sum was largest."""
        totals = list(accumulate(change for _, change in self._events))
        moment = max(range(self._watched_from - 1, len(totals)), key=totals.__getitem__)
        parts = Counter(dict.fromkeys(PARTS, 0))
        for block, change in self._events[: moment + 1]:
            parts[block.part] += change
        return dict(parts)

    def _free(self, storage: int) -> None:
        self._resize(self._live.pop(storage), 0)

    def _resize(self, block: _Allocation, size: int) -> None:
        self._events.append((block, size - block.size))
        block.size = size


def _in_fsdp() -> bool:
    frame: Any = sys._getframe()
    for _ in range(_FSDP_DEPTH):
        frame = frame.f_back or frame
        if frame.f_code.co_filename.endswith(("_fsdp_collectives.py", "_fsdp_param.py")):
            return True
    return False

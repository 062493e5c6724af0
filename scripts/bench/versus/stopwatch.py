"""The timer inside one side of a comparison. Each side is a process that works only during its turn."""

import ctypes
import gc
import time
from dataclasses import dataclass
from enum import Enum, auto
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch
from devices import synchronize
from numpy.typing import NDArray
from torch import Tensor


class Turn(Enum):
    CHECK = auto()  # warms up, and hands over full tensors to be compared
    TIME = auto()
    WEIGH = auto()  # starts from a trimmed heap, which costs time
    END = auto()


@dataclass(frozen=True)
class Lap:
    seconds: float
    peak_mib: float  # resident or on the accelerator, beyond what was at the start
    results: dict[str, NDArray[np.float32]]


class Stopwatch:
    """`while watch.start(): ...; watch.stop(loss=...)`. What follows `stop` is not timed."""

    def __init__(self, judge: Connection, laps: int, device: torch.device) -> None:
        self.laps, self.device = laps, device
        self._judge = judge
        self._last: Lap | None = None

    def start(self) -> bool:
        """Waits for this side's turn. False once the contest is over."""
        synchronize(self.device)  # or untimed work would run in another side's turn
        self._judge.send(self._last)
        self._turn = self._judge.recv()
        if self._turn is Turn.WEIGH:
            gc.collect()
            self._reset_peak()
        self._before, self._began = self._memory_mib(peak=False), time.perf_counter()
        return self._turn is not Turn.END

    def stop(self, extra_seconds: float = 0.0, /, **results: float | Tensor) -> None:
        """`extra_seconds` is this lap's share, in seconds, of work that was done beforehand."""
        synchronize(self.device)
        seconds, peak = time.perf_counter() - self._began + extra_seconds, self._memory_mib(peak=True) - self._before
        shown = {
            name: np.array(value.detach().float().cpu().numpy() if isinstance(value, Tensor) else value, np.float32)
            for name, value in results.items()
            if self._turn is Turn.CHECK or not getattr(value, "ndim", 0)
        }
        self._last = Lap(seconds, peak, shown)

    def _reset_peak(self) -> None:
        if self.device.type == "cpu":
            ctypes.CDLL("libc.so.6").malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
        else:
            torch.accelerator.reset_peak_memory_stats(self.device)

    def _memory_mib(self, *, peak: bool) -> float:
        if self.device.type == "cpu":
            return _status_mib("VmHWM" if peak else "VmRSS")
        allocated = torch.accelerator.max_memory_allocated if peak else torch.accelerator.memory_allocated
        return allocated(self.device) / 2**20


def _status_mib(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024

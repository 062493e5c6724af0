"""Whether a rank's memory grows steadily, as with a leak, and not in the jumps of an allocator that is warming up."""

from typing import NamedTuple

import numpy as np

_QUARTERS = 4
_MIN_SAMPLES = 2 * _QUARTERS
_MAX_SAMPLES = 512
_MIN_BYTES, _MIN_FRACTION = 32e6, 0.05  # of the whole rise, and of that over the level
_STEADY = 0.6  # each quarter's rise, over their mean


class Growth(NamedTuple):
    first_step: int
    bytes_per_step: float
    level: int


class MemoryHistory:
    """Samples of the bytes in use, thinned as the run goes on."""

    def __init__(self) -> None:
        self._samples: list[tuple[int, int]] = []  # step, bytes
        self._offered, self._stride = 0, 1

    def add(self, step: int, used: int) -> None:
        if self._offered % self._stride == 0:
            self._samples.append((step, used))
        self._offered += 1
        if len(self._samples) > _MAX_SAMPLES:
            self._samples, self._stride = self._samples[::2], 2 * self._stride

    def growth(self) -> Growth | None:
        """Over the whole history or, for a leak that began later, its last half, its last quarter and so on."""
        samples = np.array(self._samples, np.float64)
        while len(samples) >= _MIN_SAMPLES:
            steps, floors = np.array([each.min(axis=0) for each in np.array_split(samples, _QUARTERS)]).T
            rise, rates = floors[-1] - floors[0], np.diff(floors) / np.diff(steps)
            if rise >= max(_MIN_BYTES, _MIN_FRACTION * floors[0]) and rates.min() >= _STEADY * rates.mean():
                return Growth(int(steps[0]), float(rates.mean()), int(samples[-1, 1]))
            samples = samples[len(samples) // 2 :]
        return None

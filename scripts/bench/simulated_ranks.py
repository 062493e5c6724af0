"""Ranks whose times come from a formula, under the real dealer, detector and rebalancer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.data.deal import ShareSchedule, deal
from harness.diag.stragglers.rebalance import Rebalancer
from harness.diag.stragglers.report import Detector, WindowDetails

THRESHOLD, PREFETCH, MEAN_LENGTH = 0.1, 2, 600


@dataclass
class SimulatedJob:
    """A healthy rank computes for about a second a step. Lengths are log-normal, and cut at 2,048 tokens."""

    ranks: int
    examples_per_rank: int = 16
    fixed: float = 0.1  # the fraction of a rank's time that does not depend on its examples
    noise: float = 0.03  # of each rank's time in each step
    interval: int = 50
    rebalances: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        self.step, self.schedule, self.deals = 0, ShareSchedule(), list[list[float]]()
        self.report: dict[str, Any] = {}
        self._first_timed, self._rng = 0, np.random.default_rng(self.seed)
        self._detector = Detector([f"host{rank // 8}" for rank in range(self.ranks)], THRESHOLD)
        self._rebalancer = Rebalancer(self.ranks, THRESHOLD, ("device", "data"))

    def window(self, slow: Mapping[int, float] | None = None, loading: Mapping[int, float] | None = None) -> float:
        """Returns the mean step. By rank, `slow` is a factor, and `loading` the seconds to read an equal share."""
        factors, loads = np.ones(self.ranks), np.full(self.ranks, 0.05)
        for values, given in ((factors, slow or {}), (loads, loading or {})):
            values[list(given)] = list(given.values())
        steps = [self._step(factors, loads) for _ in range(self.interval)]
        timed = np.stack(steps[max(0, self._first_timed - (self.step - self.interval + 1)) :], axis=1)
        shares = self.schedule.at(self.step)
        details = WindowDetails(timed[..., 6:], {"checkpoint": 0, "observe": 0}, shares and list(shares))
        self.report = self._detector.report(self.step, timed[..., :6], None, details)
        if self.rebalances and (new := self._rebalancer.next_deal(self.report)):
            self._first_timed = self.step + PREFETCH + 1
            self.schedule.set(self._first_timed, new.shares)
            self.deals.append(new.shares)
        return float(np.mean([each[0, :5].sum() for each in steps]))

    def _step(self, factors: np.ndarray, loads: np.ndarray) -> np.ndarray:
        """[ranks, column]: the times, the work, and the loading."""
        self.step += 1
        count = self.ranks * self.examples_per_rank
        lengths = self._rng.lognormal(np.log(MEAN_LENGTH) - 0.18, 0.6, count).clip(16, 2048).astype(np.int64)
        by_rank = deal(np.arange(count), lengths, self.ranks, self.schedule.at(self.step))
        tokens = np.array([lengths[own].sum() for own in by_rank], np.float64)
        part = tokens / (self.examples_per_rank * MEAN_LENGTH)
        compute = factors * (self.fixed + (1 - self.fixed) * part) * self._rng.normal(1, self.noise, self.ranks)
        load, transfer, nothing = loads * part, 0.02, np.zeros(self.ranks)
        data = np.maximum(0, load - compute.max() - transfer)  # the loader works while the last step computes
        wait = data.max() - data + compute.max() - compute + transfer
        return np.stack([data, compute, nothing, wait, nothing, tokens, tokens / tokens.mean(), load], axis=1)

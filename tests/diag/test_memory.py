import numpy as np
import pytest

from harness.diag.memory.growth import MemoryHistory

MB = 1e6


def first_growth(level, steps, seed=0):
    """The step at which growth is found, and its rate, on 1 GB with noise of 20 MB."""
    history, rng = MemoryHistory(), np.random.default_rng(seed)
    for step in range(10, steps + 1, 5):
        history.add(step, round(1000 * MB + level(step) + rng.uniform(0, 20 * MB)))
        if step % 50 == 0 and (growth := history.growth()):
            return step, growth.bytes_per_step
    return None


@pytest.mark.parametrize(
    ("level", "by_step", "rate"),
    [
        (lambda step: 5 * MB * step, 50, 5 * MB),
        (lambda step: 0.01 * MB * step, 10_000, 0.01 * MB),
        (lambda step: MB * max(0, step - 15_000), 15_700, MB),
    ],
)
def test_a_leak_is_found_whether_fast_slow_or_late(level, by_step, rate):
    step, found = first_growth(level, 20_000)
    assert (step <= by_step, found) == (True, pytest.approx(rate, rel=0.25))


@pytest.mark.parametrize(
    "level",
    [
        lambda step: 0,
        lambda step: 500 * MB * (step > 300),  # a longer example than any before
        lambda step: 300 * MB * (1 - 0.9**step),  # an allocator that warms up
        lambda step: 400 * MB * (step % 500 == 0),  # a checkpoint's copy
    ],
)
def test_jumps_and_warming_up_are_no_leak(level):
    assert [first_growth(level, 5000, seed) for seed in range(3)] == [None] * 3

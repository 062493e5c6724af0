import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from harness.diag.diagnostic import DiagnosticContext
from harness.diag.failure_locator import FailureLocator
from harness.diag.memory.growth import MemoryHistory
from harness.diag.memory.monitor import MemoryMonitor
from harness.distributed.world import World
from harness.io.run_folder import DiagDir
from harness.trace import scope
from tests.diag.toy import run_steps
from tests.support.launch import read_lines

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


def test_on_an_accelerator_the_allocators_peak_is_charged_to_the_scope_that_raised_it(tmp_path, monkeypatch):
    stats, peaks = (
        {"allocated_bytes.all.current": 100, "allocated_bytes.all.peak": 100},
        iter([300, 300, 900, 900, 900]),
    )
    monkeypatch.setattr(torch.accelerator, "memory_stats", lambda _: stats)
    monkeypatch.setattr(torch.accelerator, "reset_peak_memory_stats", lambda _: None)
    monkeypatch.setattr("harness.diag.memory.monitor.meter_for", lambda _: SimpleNamespace(capacity=1000))
    context = DiagnosticContext(World(device=torch.device("cuda", 0)), DiagDir(tmp_path))
    trainer, locator = SimpleNamespace(optimizer=SimpleNamespace(updaters=[]), steps=5), FailureLocator(context, None)

    def work():
        with scope("forward"):
            pass
        with scope("backward"):
            stats["allocated_bytes.all.peak"] = next(peaks)

    records = run_steps([locator, MemoryMonitor(context, trainer, locator, 50, list)], work, steps=5)
    peak = json.loads((tmp_path / "rank0/memory_peak.json").read_text())
    assert (peak["step"], peak["scope"], peak["parts"]["activations"]) == (3, ["step", "backward"], 800)
    assert [row["device_bytes"] for row in read_lines(tmp_path / "rank0/memory.jsonl")] == [100] * 3
    assert records[-1].numbers["memory/peak_bytes"] == 900

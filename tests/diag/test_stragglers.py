"""The detector, on simulated timings."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.diag.stragglers.analysis import peers_median, steps_to_convict
from harness.diag.stragglers.report import Detector, alert, verdict

SLOW = 1


def simulate(rng, ranks, fault=None, steps=50, uneven=True):
    """A 100 ms step with a fixed cost of 30%, 10% noise and rare stalls. Everyone waits for the last rank."""
    shape = (ranks, steps)
    work = rng.uniform(0.7, 1.3, shape) if uneven else np.ones(shape)
    work[SLOW] *= 1.6 if fault == "work" else 1
    compute = 0.08 * (0.3 + 0.7 * work) * rng.normal(1, 0.1, shape) + 0.02 * (rng.random(shape) < 0.02)
    data, gc = 0.02 * rng.normal(1, 0.1, shape), np.zeros(shape)
    compute[SLOW] *= 1.4 if fault == "device" else 1
    data[SLOW] += 0.025 if fault == "data" else 0
    gc[SLOW, ::10] = 0.15 if fault == "gc" else 0
    busy = data + compute + gc
    return np.stack([data, compute, gc, busy.max(axis=0) - busy, np.zeros(shape), work], axis=2)


def reports(ranks, fault, seed=0, windows=2, **options):
    rng, detector = np.random.default_rng(seed), Detector([f"host{rank}" for rank in range(ranks)], threshold=0.1)
    return [detector.report(window, simulate(rng, ranks, fault, **options)) for window in range(windows)]


def named(entries):
    return [(entry["rank"], entry["cause"]) for entry in entries]


@pytest.mark.parametrize("uneven", [False, True])
@pytest.mark.parametrize("ranks", [2, 8, 64])
@pytest.mark.parametrize("fault", ["device", "work", "data", "gc", None])
def test_exactly_the_right_rank_and_cause_are_named(ranks, fault, uneven):
    expected = [(SLOW, fault)] if fault else []
    right = [named(reports(ranks, fault, seed, uneven=uneven)[1]["stragglers"]) == expected for seed in range(20)]
    assert sum(right) >= 19


def test_one_window_makes_a_suspect_and_two_a_straggler():
    first, second = reports(3, "data")
    assert (named(first["suspects"]), first["stragglers"]) == ([(SLOW, "data")], [])
    assert second["stragglers"][0]["excess_ms"] == pytest.approx(25, abs=2)
    assert "rank 1 gets its data late (straggler" in verdict(second)
    assert alert(second["stragglers"][0], second).splitlines()[0] == "Straggler: rank 1 on host1 gets its data late."


def test_short_windows_are_pooled_until_they_can_tell():
    short = reports(2, "data", windows=6, steps=3)
    assert [(report["steps"], report["judged"]) for report in short] == [(3, False), (6, False), (9, True)] * 2
    assert [named(report["stragglers"]) for report in short] == [[]] * 5 + [[(SLOW, "data")]]


def test_a_rank_with_all_the_work_is_not_called_a_slow_device():
    rows = simulate(np.random.default_rng(0), 2)
    rows[0, :, 1], rows[0, :, 5] = 0.004, 0
    assert named(Detector("ab", 0.1).report(50, rows)["suspects"]) == [(1, "work")]


def test_waiting_accuses_nobody():
    rows = simulate(np.random.default_rng(0), 4)
    rows[:, :, 3] += np.array([[0.3], [0.3], [0.9], [0.3]])
    report = Detector("abcd", 0.1).report(50, rows)
    assert (report["suspects"], report["communication_bound"]) == ([], True)


def test_scores_compare_compute_with_peers_and_with_the_ranks_own_best():
    detector, rows = Detector("ab", 0.1), np.full((2, 10, 6), 0.1)
    detector.report(10, rows.copy())
    rows[1, :, 1] *= 2
    scores = [(row["relative_score"], row["individual_score"]) for row in detector.report(20, rows)["ranks"]]
    assert scores == [(1, 1), (0.5, 0.5)]


def test_one_rank_and_an_empty_window_still_get_a_report():
    detector = Detector("a", 0.1)
    assert "warming up" in verdict(detector.report(1, np.zeros((1, 0, 6))))
    assert "no peers" in verdict(detector.report(51, simulate(np.random.default_rng(0), 2)[:1]))


def test_the_sign_test_thresholds():
    cases = [(50, 2), (50, 8), (8, 2), (7, 2), (10, 8), (9, 8)]
    assert [steps_to_convict(*case) for case in cases] == [35, 37, 8, None, 10, None]


@given(st.integers(2, 9), st.integers(0, 99))
def test_peers_median_leaves_each_rank_out(ranks, seed):
    values = np.random.default_rng(seed).integers(5, size=(ranks, 6)).astype(float)
    expected = [np.median(np.delete(values, rank, axis=0), axis=0) for rank in range(ranks)]
    assert np.array_equal(peers_median(values), expected)

"""The detector, on simulated and recorded timings."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.diag.config import ScoreThresholds
from harness.diag.stragglers.analysis import peers_median, steps_for_significance
from harness.diag.stragglers.messages import alert, verdict
from harness.diag.stragglers.report import Detector
from harness.diag.stragglers.timings import replay
from harness.diag.watch import StragglerWatch, scope
from harness.errors import UserError
from harness.io.files import read_jsonl
from tests.support.launch import run

SLOW = 1
RECORDED = Path(__file__).parent / "timings"  # of a busy machine under DDP, each with the drill in its name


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


def test_waiting_makes_no_rank_a_suspect():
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
    assert [steps_for_significance(*case) for case in cases] == [35, 37, 8, None, 10, None]


@given(st.integers(2, 9), st.integers(0, 99))
def test_peers_median_leaves_each_rank_out(ranks, seed):
    values = np.random.default_rng(seed).integers(5, size=(ranks, 6)).astype(float)
    expected = [np.median(np.delete(values, rank, axis=0), axis=0) for rank in range(ranks)]
    assert np.array_equal(peers_median(values), expected)


def test_sections_are_scored_and_the_innermost_explains_the_excess():
    detector, rows = Detector("ab", 0.1, ScoreThresholds(section_individual=0.4)), np.full((2, 10, 6), 0.1)
    steady = {"forward": [0.06, 0.06], "mine": [0.02, 0.02], "tiny": [1e-5, 1e-5], "rare": [None, 0.01]}
    detector.report(10, rows.copy(), steady)
    rows[1, :, 1] += 0.06
    report = detector.report(20, rows, {**steady, "forward": [0.06, 0.12], "mine": [0.02, 0.08], "tiny": [1e-5, 9e-5]})
    sections = report["scores"]["sections"]
    assert (sections["mine"]["relative"], sections["mine"]["individual"]) == ([1, 0.25], [1, 0.25])
    assert sections["rare"]["relative"] == [None, None]
    assert {(flag["rank"], flag["name"], flag["kind"]) for flag in report["scores"]["flagged"]} == {
        (1, "device", "device_relative"),
        (1, "device", "device_individual"),
        (1, "forward", "section_relative"),
        (1, "mine", "section_relative"),
        (1, "mine", "section_individual"),
    }
    assert report["suspects"][0]["section"] == "mine"


def test_thousands_of_ranks():
    assert named(reports(4096, "data")[1]["stragglers"]) == [(SLOW, "data")]


@pytest.mark.parametrize("path", sorted(RECORDED.glob("*.jsonl")), ids=lambda path: path.stem)
def test_timings_recorded_on_two_real_ranks(path):
    cause, _, rank = path.stem.partition("-rank")
    assert named(replay(path)[-1]["stragglers"]) == ([(int(rank), cause)] if rank else [])


def test_a_replay_drops_the_windows_that_a_resume_took_again(tmp_path):
    opening, first, second = (RECORDED / "data-rank1.jsonl").read_text().splitlines(keepends=True)
    resumed = json.dumps({**json.loads(opening), "start": json.loads(first)["step"]}) + "\n"
    (path := tmp_path / "timings.jsonl").write_text(opening + first + second + resumed + second + second[:50])
    assert [(report["step"], report["stragglers"]) for report in replay(path)] == [(50, []), (100, [])]


@pytest.mark.parametrize(("level", "sections"), [(0, None), (1, ["step"]), (2, ["step", "data", "mine"])])
def test_a_users_own_loop_at_each_level(tmp_path, level, sections):
    with StragglerWatch(tmp_path, level=level, interval=2, warmup=0) as watch:
        for _ in watch.steps(["abc", "a"], work=len):
            scope("mine")(sum)(range(9))
    assert (watch.report and list(watch.report["scores"]["sections"])) == sections
    assert [line["ranks"][0]["work"] for line in read_jsonl(tmp_path / "stragglers.jsonl")] == [2] * bool(level)


def test_a_users_mistakes_are_named(tmp_path):
    with pytest.raises(UserError, match="Did you mean interval"):
        StragglerWatch(tmp_path, intervall=2)
    with pytest.raises(TypeError, match="needs a name"):
        scope(len)
    with StragglerWatch(tmp_path) as watch, watch.step(), pytest.raises(UserError, match="a new folder"):
        StragglerWatch(tmp_path).__enter__()


def test_a_users_own_loop_needs_none_of_the_rest():
    code = "import sys, harness.diag.watch; print(*sys.modules)"
    loaded = set(run([sys.executable, "-c", code]).stdout.split())
    assert not loaded & {"hydra", "omegaconf", "wandb", "transformers", "jinja2", "harness.run", "harness.data"}


def test_more_work_is_charged_only_with_the_time_that_it_costs():
    rows = simulate(np.random.default_rng(0), 2, uneven=False)
    rows[SLOW, :, 5] = 2
    assert Detector("ab", 0.1).report(50, rows.copy())["suspects"] == []
    rows[SLOW, :, 1] += 0.03
    (suspect,) = Detector("ab", 0.1).report(50, rows)["suspects"]
    assert (suspect["cause"], suspect["excess_ms"]) == ("work", pytest.approx(30, abs=5))

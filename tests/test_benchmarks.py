"""The judge of scripts/bench/run, on sides that do next to nothing; and scripts/bench/accelerator."""

import argparse
import importlib
import json
import sys
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from tests.support.launch import ROOT, environment, run


@pytest.fixture
def versus(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts" / "bench")
    return lambda name: importlib.import_module(f"versus.{name}")


def answer(value, surcharge, watch, folder):
    while watch.start():
        watch.stop(surcharge, **({} if value is None else {"gradient": torch.full((3,), value)}))


def two_sides(judge, theirs):
    sides = [judge.Side("ours", partial(answer, 1.0, 100)), judge.Side("peer", partial(answer, theirs, 200), 3)]
    return judge.Contest("A title", sides, rounds=3)


@pytest.mark.slow
@pytest.mark.parametrize("theirs", [1.001, float("nan"), None])
def test_a_side_that_disagrees_or_shows_nothing_is_not_timed(versus, theirs):
    judge = versus("contest")
    with pytest.raises(judge.ContestError, match="peer differs from ours"):
        judge.hold(two_sides(judge, theirs))


@pytest.mark.slow
def test_a_ratio_under_its_target_is_called_short(versus):
    judge, scoreboard = versus("contest"), versus("scoreboard")
    contest = two_sides(judge, 1.0)
    scored = scoreboard.score(contest, judge.hold(contest))
    assert scored["sides"][1]["speed"]["ratio"] == pytest.approx(2, rel=0.05)
    assert "(target 3: SHORT)" in scoreboard.as_text(scored)


def test_a_contest_keeps_ours_and_the_sides_asked_for(versus):
    judge = versus("contest")
    contest = judge.Contest("A title", [judge.Side(name, print) for name in ("ours", "TRL, defaults", "TRL, packed")])
    assert [side.name for side in contest.against("packed").sides] == ["ours", "TRL, packed"]
    assert contest.against("") == contest
    with pytest.raises(judge.ContestError, match="TRL, defaults; TRL, packed"):
        contest.against("ours")


def test_a_ratio_is_of_total_times_and_its_error_of_paired_rounds(versus):
    ratio = versus("scoreboard").ratio
    assert ratio([2, 4, 6], [1, 2, 3]) == (2, 0)
    assert ratio([1, 3], [1, 1]) == pytest.approx((2, 1))


def test_on_an_accelerator_a_lap_waits_for_the_device_and_asks_its_allocator(versus, monkeypatch):
    stopwatch, device = versus("stopwatch"), Mock()
    device.memory_allocated.return_value, device.max_memory_allocated.return_value = 2**20, 5 * 2**20
    device.judge.recv.return_value = stopwatch.Turn.WEIGH
    monkeypatch.setattr(torch, "accelerator", device)
    monkeypatch.setattr(stopwatch, "time", device.time)
    device.time.perf_counter.side_effect = [1.0, 3.0]
    watch = stopwatch.Stopwatch(device.judge, 1, torch.device("cuda", 0))
    watch.start()
    watch.stop()
    assert (watch._last.seconds, watch._last.peak_mib) == (2, 4)
    order = [name for name, *_ in device.mock_calls if name.endswith(("synchronize", "perf_counter", "stats"))]
    assert order == ["synchronize", "reset_peak_memory_stats", "time.perf_counter", "synchronize", "time.perf_counter"]


@pytest.mark.parametrize(
    ("words", "message"), [("--device npu", "--device npu is not available"), ("train.device=cuda", "use --device")]
)
def test_a_device_that_would_be_ignored_is_refused(versus, monkeypatch, capsys, words, message):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: None)
    monkeypatch.setattr(sys, "argv", ["bench", *words.split()])
    (parser := argparse.ArgumentParser()).add_argument("overrides", nargs="*")
    with pytest.raises(SystemExit):
        importlib.import_module("devices").parse_with_device(parser)
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_accelerator_benchmark_runs_on_a_cpu(tmp_path):
    done = run(
        [ROOT / "scripts/bench/accelerator", "--device", "cpu"],
        cwd=tmp_path,
        env=environment(PYTHON=sys.executable),
        check=False,
    )
    assert [path.name for path in tmp_path.iterdir()] == ["accelerator.json"]
    report = json.loads((tmp_path / "accelerator.json").read_text())
    assert done.returncode == 0, json.dumps(report["tests"] | report["steps"], indent=2)
    assert sum(each["tests"] - each["skipped"] for each in report["tests"].values()) == 14
    assert list(report["steps"]) == ["sft", "dspark", "domino", "ibot"]
    for step in report["steps"].values():
        assert step["estimated_peak_bytes"] == pytest.approx(step["peak_bytes"], rel=0.2)
    assert report["steps"]["sft"]["fast_paths"]["packed attention"]["loss_difference"] < 1e-5

"""The dealer, the detector and the rebalancer together, on simulated ranks."""

import itertools

import numpy as np
import pytest

from scripts.bench.simulated_ranks import SimulatedJob


def parts(job, rank):
    return [shares[rank] / max(shares) for shares in job.deals]


def named(job):
    return [(each["rank"], each["cause"]) for each in job.report["stragglers"]]


@pytest.mark.parametrize("fixed", [0.0, 0.3, 0.8])
@pytest.mark.parametrize("ranks", [2, 8])
def test_a_slow_rank_is_dealt_less_is_still_named_and_gets_its_share_back(ranks, fixed):
    job = SimulatedJob(ranks, fixed=fixed, noise=0.1)
    job.window()
    job.window({1: 2})
    assert job.deals == []
    for _ in range(12):
        job.window({1: 2})
        assert named(job) == [(1, "device")]
    assert job.report["ranks"][1]["slowdown"] == pytest.approx(2, rel=0.12)
    assert job.report["stragglers"][0]["rebalanced"]
    assert parts(job, 1) == sorted(parts(job, 1), reverse=True)
    assert parts(job, 1)[0] <= 0.55
    assert set(parts(job, 0)) == {1}

    job.window()
    job.window()
    assert (parts(job, 1)[-1], job.report["suspects"]) == (1, [])


def test_two_ranks_reach_the_ideal_gain():
    job = SimulatedJob(2, fixed=0.0, examples_per_rank=64)
    seconds = [job.window({1: 2}) for _ in range(6)]
    assert np.mean(seconds[:2]) / np.mean(seconds[3:]) == pytest.approx(1.5, abs=0.06)


def test_most_of_the_lost_time_is_won_back_on_64_ranks():
    job, healthy = SimulatedJob(64, interval=20), SimulatedJob(64, interval=20).window()
    seconds = [job.window({9: 2, 40: 1.5}) for _ in range(5)]
    assert (seconds[0] - seconds[-1]) / (seconds[0] - healthy) > 0.9
    assert named(job) == [(9, "device"), (40, "device")]


def test_a_slow_loader_stays_named_once_nobody_waits_for_it():
    job = SimulatedJob(8)
    seconds = [job.window(loading={3: 2.0}) for _ in range(6)]
    assert (named(job), seconds[-1] < 0.62 * seconds[0]) == ([(3, "data")], True)
    assert job.report["ranks"][3]["data_ms"] < 20
    job.window()
    assert parts(job, 3)[-1] == 1


def test_shares_follow_a_speed_that_changes():
    job, reached = SimulatedJob(2, fixed=0.0), []
    for factor in (2, 4, 1.4):
        for _ in range(5):
            job.window({0: factor})
        reached.append(1 / parts(job, 0)[-1])
    assert reached == pytest.approx([2, 4, 1.4], rel=0.12)


@pytest.mark.parametrize("examples", [2, 4, 16])
def test_noise_and_few_examples_make_no_oscillation(examples):
    for seed in range(5):
        job = SimulatedJob(2, examples, noise=0.15, interval=25, seed=seed)
        for _ in range(30):
            job.window({1: 2})
        directions = np.sign(np.diff([1, *parts(job, 1)]))
        assert sum(first != second for first, second in itertools.pairwise(directions)) <= 2
        assert max(parts(job, 1)) < 0.7


def test_healthy_ranks_are_left_alone():
    job = SimulatedJob(4, noise=0.15)
    for _ in range(40):
        job.window()
    assert job.deals == []


def test_shares_that_gain_nothing_are_taken_back_until_the_rank_has_recovered():
    job = SimulatedJob(2)
    for _ in range(10):  # uneven shares cost every rank as much again, as one more pass under FSDP can
        cost = 2 if job.deals and parts(job, 1)[-1] < 1 else 1
        job.window({0: cost, 1: 2 * cost})
    assert (parts(job, 1)[0] < 1, parts(job, 1)[-1], parts(job, 1).count(1)) == (True, 1, 1)
    for slow in ({}, {1: 2}, {1: 2}):
        job.window(slow)
    assert parts(job, 1)[-1] < 1

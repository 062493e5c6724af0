"""Slow links, the job's bottleneck, a GPU's readings and drills' labels, on made-up timings."""

import threading
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pynvml
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.diag.config import FaultConfig
from harness.diag.gpu_health import GpuHealth
from harness.diag.stragglers.links import ProbeSchedule
from harness.diag.stragglers.messages import alert, verdict
from harness.diag.stragglers.report import TIMES, Detector, WindowDetails, as_window
from harness.distributed import link_probe
from harness.distributed.link_probe import partners
from tests.support.live import wait_until

STEPS = 20


def rows(ranks, **seconds):
    """A step computes for 0.1 s. A value is for every rank, or a list with one for each."""
    times = np.ones((ranks, STEPS, 6))
    for column, name in enumerate(TIMES):
        times[..., column] = np.reshape(({"compute": 0.1} | seconds).get(name, 0), (-1, 1))
    return times


def confirmed(times, drill=None, between=None, **fields):
    """The report of the second of two such windows."""
    detector = Detector([f"host{rank}" for rank in range(len(times))], 0.1, drill=drill)
    loading = np.tile([1.0, 0.0], (*times.shape[:2], 1))
    details = WindowDetails(loading, {"checkpoint": 0, "observe": 0} | (between or {}), **fields)
    return [detector.report(step, times, None, details) for step in (STEPS, 2 * STEPS)][1]


def probe(ranks, is_slow):
    pairs = [(rank, partner) for rank in range(ranks) for partner in partners(rank, ["a"] * ranks)]
    return [(*pair, 0.02 if is_slow(*pair) else 0.001) for pair in pairs]


@pytest.mark.parametrize(
    ("ranks", "is_slow", "blamed"),
    [
        (2, lambda sender, _: sender == 1, [1]),
        (2, lambda *_: True, []),  # two ranks have no third to tell whose end it is
        (3, lambda *ends: 0 in ends, [0]),
        (8, lambda *ends: 5 in ends, [5]),
        (8, lambda _, receiver: receiver == 5, [5]),
        (8, lambda *_: True, []),
    ],
)
def test_a_probe_pins_a_slow_link_to_a_rank(ranks, is_slow, blamed):
    report = confirmed(rows(ranks, wait=0.06), probe=probe(ranks, is_slow))
    assert [(each["rank"], each["cause"]) for each in report["stragglers"]] == [(rank, "link") for rank in blamed]
    assert [each["share"] for each in report["stragglers"]] == [pytest.approx(0.95 * 0.06 / 0.16)] * len(blamed)
    assert report["bottleneck"] == "communication"


def test_a_probe_does_not_fall_into_step_with_the_schedulers_tick(monkeypatch):
    """On a busy host, a message sent right after a tick can wait for the next one, and so the one after it too."""
    tick, transfer, clock = 0.004, 0.0004, SimpleNamespace(since_tick=0.0)

    def sleep(seconds):
        clock.since_tick += seconds

    def send(*_):
        began, clock.since_tick = clock.since_tick, 0.0
        return tick - began if began < tick / 2 else transfer

    monkeypatch.setattr(link_probe, "dist", Mock())
    monkeypatch.setattr(link_probe, "time", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(link_probe, "_send", send)
    assert link_probe.probe_links(Mock(rank=0, device=torch.device("cpu")), ["a", "a"]) == [(0, 1, transfer)]


def test_links_are_probed_only_if_time_passes_after_the_last_rank_has_arrived():
    schedule = ProbeSchedule(0.1)
    assert not schedule.is_due(as_window(rows(2, compute=[0.1, 0.3], wait=[0.2, 0.001])))
    chatty, worse = as_window(rows(2, wait=0.03)), as_window(rows(2, wait=0.05))
    assert schedule.is_due(chatty)
    schedule.record(chatty, probe(2, lambda *_: False))
    assert [schedule.is_due(chatty) for _ in range(10)] == [False] * 9 + [True]
    schedule.record(chatty, probe(2, lambda *_: False))
    assert schedule.is_due(worse)
    schedule.record(worse, probe(2, lambda sender, _: sender == 1))
    assert schedule.is_due(worse)


@given(st.integers(1, 7), st.integers(1, 8))
def test_blocking_sends_between_partners_never_deadlock(machines, per_machine):
    hosts = [f"host{rank // per_machine}" for rank in range(machines * per_machine)]
    left = [partners(rank, hosts) if len(hosts) > 1 else [] for rank in range(len(hosts))]
    assert machines == 1 or all(hosts[rank] != hosts[each] for rank, own in enumerate(left) for each in own)
    while ready := [rank for rank, own in enumerate(left) if own and left[own[0]][:1] == [rank]]:
        left = [own[1:] if rank in ready else own for rank, own in enumerate(left)]
    assert not any(left)


@pytest.mark.parametrize(
    ("seconds", "between", "name", "share"),
    [
        ({"wait": 0.01, "data": 0.015}, {}, "compute", 0.8),
        ({"data": 0.1}, {}, "data", 0.5),
        ({"data": 0.06}, {}, "data", 0.375),  # it need not be the largest part
        ({"wait": 0.3}, {}, "communication", 0.75),
        ({"compute": [0.1, 0.4], "wait": [0.3, 0]}, {}, "compute", 1),  # waiting for a slow peer is no communication
        ({}, {"checkpoint": 0.1 * STEPS}, "checkpoint", 0.5),
        ({"gc": 0.05}, {"observe": 0.05 * STEPS}, "host", 0.5),
    ],
)
def test_the_bottleneck_and_its_share(seconds, between, name, share):
    report = confirmed(rows(2, **seconds), between=between)
    assert (report["bottleneck"], report["bottleneck_share"]) == (name, share)
    assert report["suspects"] or f"{share:.0%} of a step. {report['bottleneck_action']}" in verdict(report)


def test_only_the_drills_own_straggler_is_called_a_drill():
    times = rows(4, compute=[0.1, 0.2, 0.1, 0.1], data=[0, 0, 0.1, 0])
    report = confirmed(times, FaultConfig("slow", 1, 1, None))
    titles = {each["rank"]: alert(each, report).splitlines()[0] for each in report["stragglers"]}
    assert {rank: title.endswith("This is a drill.") for rank, title in titles.items()} == {1: True, 2: False}
    assert report["drill"] == "rank 1 computes 2 times as long, from step 1 on"


def test_a_verdict_quotes_what_nvml_read_on_another_thread(monkeypatch):
    """With the real package's names and constants, but no driver."""
    threads, answers = set(), {"nvmlInit": None, "nvmlShutdown": None}
    answers |= {"nvmlDeviceGetMaxClockInfo": 1980, "nvmlDeviceGetEnforcedPowerLimit": 700_000}
    answers |= {"nvmlDeviceGetClockInfo": 1110, "nvmlDeviceGetTemperature": 88, "nvmlDeviceGetPowerUsage": 412_300}
    reasons = pynvml.nvmlClocksEventReasonSwThermalSlowdown | pynvml.nvmlClocksEventReasonGpuIdle
    for name, answer in {**answers, "nvmlDeviceGetCurrentClocksThrottleReasons": reasons}.items():
        monkeypatch.setattr(pynvml, name, lambda *_, answer=answer: threads.add(threading.get_ident()) or answer)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", {"GPU-abc": "handle"}.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="abc"))
    monkeypatch.setattr("harness.diag.gpu_health._POLL_SECONDS", 0.001)
    with GpuHealth(torch.device("cuda", 0)) as health:
        gpu = wait_until(health.take, seconds=20)
    for thread in threading.enumerate():
        if thread.name == "nvml":
            thread.join()
    assert threading.get_ident() not in threads

    report = confirmed(rows(2, compute=[0.1, 0.2]), gpus=[gpu | {"clock_mhz": 1965}, gpu])
    quoted = "Its GPU ran at 1,110 of 1,980 MHz (its peers at 1,965), up to 88 °C and 412 of 700 W, throttled by heat."
    assert alert(report["stragglers"][0], report).splitlines()[1].endswith(quoted)

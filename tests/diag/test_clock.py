import gc
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from harness.diag.clock import StepClock
from harness.diag.diagnostic import DiagnosticContext
from harness.diag.phases.recorder import PhaseLog
from harness.diag.throughput import Throughput, bf16_peak_tflops
from harness.distributed.waits import tracing_fsdp_streams
from harness.distributed.world import World
from harness.engine.observer import StepRecord
from harness.io.run_folder import DiagDir
from harness.trace import scope
from tests.diag.toy import run_steps


@pytest.fixture
def now(monkeypatch):
    """A clock that only the test advances."""
    state = SimpleNamespace(ns=0)
    monkeypatch.setattr("harness.diag.clock.time", SimpleNamespace(perf_counter_ns=lambda: state.ns))
    return state


def one_step(state):
    with scope("step"):
        state.ns += 1
        with scope("forward"):
            state.ns += 10
            with scope("a user's own"):
                state.ns += 20
                with scope("wait"):
                    state.ns += 400
            state.ns += 30
    with scope("evaluate"), scope("forward"):
        state.ns += 5000


def spent(clock):
    return {phase: ns for phase, ns in clock.last.durations.items() if ns}


def test_phases_are_disjoint_and_end_with_the_step(now):
    with StepClock(torch.device("cpu")) as clock:
        one_step(now)
    assert spent(clock) == {"other": 1, "forward": 60, "wait": 400}


def test_garbage_collection_is_taken_out_of_the_phase_it_interrupts(now):
    class Slow:
        def __del__(self):
            now.ns += 70

    callbacks = list(gc.callbacks)
    with StepClock(torch.device("cpu")) as clock, scope("step"), scope("backward"):
        now.ns += 5
        cycle = Slow()
        cycle.itself = cycle
        del cycle
        gc.collect()
    assert spent(clock) == {"backward": 5, "gc": 70}
    assert gc.callbacks == callbacks


def test_on_an_accelerator_times_come_from_events_that_are_read_late(now, monkeypatch):
    device, waits = SimpleNamespace(ns=0), []

    class Event:
        def __init__(self, enable_timing):
            self.query, self.synchronize = lambda: False, lambda: waits.append(self)

        def record(self):
            self.ns = device.ns

        def elapsed_time(self, end):
            return (end.ns - self.ns) / 1e6

    monkeypatch.setattr(torch, "get_device_module", lambda _: SimpleNamespace(Event=Event))
    with StepClock(torch.device("cuda")) as clock:
        one_step(device)
    assert (clock.last.ready, waits) == (False, [])
    assert spent(clock) == {"other": 1, "forward": 60, "wait": 400}
    assert len(waits) == 1


def test_rates_and_mfu():
    counts = {"time/step": 2.0, "data/examples": 8, "data/tokens": 300, "data/padding": 100, "data/flops": 4e14}
    known, unknown = StepRecord(dict(counts), step=1), StepRecord(dict(counts), step=1)
    Throughput(ranks=4, peak_tflops=100).on_step(known)
    Throughput(ranks=4, peak_tflops=None).on_step(unknown)
    assert [known.numbers[key] for key in ("throughput/tokens_per_second", "data/padding_share", "throughput/mfu")] == [
        150,
        0.25,
        0.5,
    ]
    assert "throughput/mfu" not in unknown.numbers
    names = ("NVIDIA A100-SXM4-80GB", "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA RTX A1000")
    assert list(map(bf16_peak_tflops, names)) == [312, 990, None, None]


def test_a_section_holds_neither_waiting_nor_itself_twice(now):
    @scope("recursive")
    def descend(depth):
        now.ns += 2
        return depth and descend(depth - 1)

    with StepClock(torch.device("cpu"), sections=True) as clock:
        one_step(now)
        assert clock.last.sections == {"forward": 60, "a user's own": 20}
        with scope("step"):
            descend(2)
        assert clock.last.sections == {"recursive": 6}


def test_mean_phases_leave_out_the_cold_and_the_traced_steps(now, tmp_path):
    durations, clock = iter([900, 900, *[10] * 8]), StepClock(torch.device("cpu"))

    @scope("forward")
    def work():
        now.ns += next(durations)

    log = PhaseLog(DiagnosticContext(World(), DiagDir(tmp_path), traced={2}), clock, "stamp", "autoload")
    assert run_steps([clock, log], work, steps=10)[-1].numbers["time/phase/forward"] == pytest.approx(
        10e-9, rel=1e-6, abs=0
    )


def test_the_time_in_which_fsdp_waits_for_weights_is_no_computing(now, monkeypatch):
    wait = FSDPParamGroup.wait_for_unshard

    def wait_long(group):
        now.ns += 100
        wait(group)

    monkeypatch.setattr(FSDPParamGroup, "wait_for_unshard", wait_long)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = fully_shard(torch.nn.Linear(2, 2), mesh=dist.init_device_mesh("cpu", (1,)))
        with StepClock(torch.device("cpu")) as clock, tracing_fsdp_streams(), scope("step"), scope("forward"):
            model(torch.ones(2)).sum().backward()
    finally:
        dist.destroy_process_group()
    assert (spent(clock), FSDPParamGroup.wait_for_unshard) == ({"wait": 200}, wait_long)

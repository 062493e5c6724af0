"""scope-stats: bytes, peaks, and where a run failed."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.profiler import profile, record_function

from harness.diag.scopes.analysis import load
from harness.io.run_folder import RankDir
from harness.trace import scope
from tests.diag.toy import run_steps, scope_stats, train_once

MB = 1_000_000


def megabytes(count):
    return torch.empty(count * MB, dtype=torch.uint8)


def scopes_of(diag):
    sample = load(RankDir(diag / "rank0")).samples[-1]
    return sample, {" > ".join(each.path[1:]): each for each in sample.root.walk()}


def profiled_rises(phases, path):
    """Per phase, how far the allocator's own count rose above its level at the phase's start."""
    with profile(profile_memory=True, acc_events=True) as profiler:
        for name, work in phases.items():
            with record_function(name):
                work()
    profiler.export_chrome_trace(str(path))
    events = sorted(json.loads(path.read_text())["traceEvents"], key=lambda event: event.get("ts", 0))
    rises = {}
    for span in (event for event in events if event["name"] in phases):
        inside = [each for each in events if each["name"] == "[memory]" and 0 <= each["ts"] - span["ts"] <= span["dur"]]
        levels = torch.tensor([0, *(each["args"]["Bytes"] for each in inside)]).cumsum(0)
        rises[span["name"]] = int(levels.max())
    return rises


def test_peaks_are_the_profilers(tmp_path):
    def phases():
        model = nn.Sequential(nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 8))
        inputs, optimizer, losses = torch.randn(300, 256), torch.optim.AdamW(model.parameters()), []
        forward, backward = lambda: losses.append(model(inputs).square().sum()), lambda: losses.pop().backward()
        return model, {"forward": forward, "backward": backward, "optimizer": optimizer.step}

    expected = profiled_rises(phases()[1], tmp_path / "trace.json")
    model, ours = phases()
    run_steps(scope_stats(tmp_path, model), lambda: [scope(name)(work)() for name, work in ours.items()])
    _, scopes = scopes_of(tmp_path)
    assert min(expected.values()) > MB
    assert {name: scopes[name].rise for name in expected} == pytest.approx(expected, abs=64)
    assert scopes["backward > Sequential > 2"].allocated >= 4 * 512 * (512 + 300)


def test_the_peak_is_the_true_one_and_not_the_sum_of_allocations(tmp_path):
    older, kept = [megabytes(8)], []

    @scope("churn")
    def churn():
        for _ in range(5):
            megabytes(2)

    def work():
        with scope("outer"):
            kept.append(megabytes(1))
            churn()
            churn()
            megabytes(2)
        with scope("release"):
            older.clear()

    (record,) = run_steps(scope_stats(tmp_path, nn.Identity()), work)
    sample, scopes = scopes_of(tmp_path)
    inner, outer = scopes["outer > churn"], scopes["outer"]
    assert (inner.calls, inner.ops, inner.allocated, inner.rise) == (2, 10, 20 * MB, 2 * MB)
    assert (outer.allocated, outer.peak - sample.base, outer.live_at_exit - sample.base) == (23 * MB, 3 * MB, MB)
    assert outer.self_ns == outer.total_ns - inner.total_ns > 0
    assert scopes["release"].live_at_exit - sample.base == -7 * MB
    assert [each.site.partition(":")[0] for each in (inner, outer)] == ["diag/test_scopes.py"] * 2
    assert record.numbers["memory/sampled_peak_bytes"] == outer.peak


def test_a_storage_that_is_resized_as_fsdp_does_is_counted(tmp_path):
    storage = megabytes(0).untyped_storage()
    run_steps(scope_stats(tmp_path, nn.Identity()), lambda: (storage.resize_(4 * MB), storage.resize_(0)))
    sample, _ = scopes_of(tmp_path)
    assert (sample.root.rise, sample.root.live_at_exit) == (4 * MB, sample.base)
    assert "resize_" not in vars(torch.UntypedStorage)


def test_an_allocators_one_peak_is_folded_into_every_open_scope(tmp_path, monkeypatch):
    stats = {"allocated": 100, "current": 100, "peak": 900}

    def scratch(count):
        stats.update(allocated=stats["allocated"] + count, peak=max(stats["peak"], stats["current"] + count))

    def work():
        with scope("outer"):
            scope("first")(scratch)(50)
            scope("second")(scratch)(20)

    device = SimpleNamespace(get_device_properties=lambda _: SimpleNamespace(total_memory=1000))
    observers = scope_stats(tmp_path, nn.Identity())
    observers[0].context.world.device = torch.device("cuda")
    torch.compiler.set_stance("default")  # do its imports before the mocks are installed
    monkeypatch.setattr(torch, "get_device_module", lambda _: device)
    monkeypatch.setattr(torch.accelerator, "reset_peak_memory_stats", lambda _: stats.update(peak=stats["current"]))
    monkeypatch.setattr(
        torch.accelerator, "memory_stats", lambda _: {f"allocated_bytes.all.{key}": stats[key] for key in stats}
    )
    run_steps(observers, work)
    sample, scopes = scopes_of(tmp_path)
    assert [scopes[name].peak for name in ("", "outer", "outer > first", "outer > second")] == [150, 150, 150, 120]
    assert sample.peak_scope.path[-1] == "first"


class Glutton(nn.Module):
    calls, act = 0, staticmethod(lambda: torch.empty(2**60, dtype=torch.uint8))

    def forward(self, inputs):
        self.calls += 1
        if self.calls == 2:
            self.act()
        return inputs


@pytest.mark.parametrize("sampled", [(1, 2), (1,), (9,)])
def test_running_out_of_memory_names_the_module_in_any_step(tmp_path, caplog, sampled):
    model = nn.ModuleDict({"body": nn.Sequential(nn.Linear(2, 2), Glutton())})
    with pytest.raises(RuntimeError, match="allocate memory"):
        run_steps(scope_stats(tmp_path, model, sampled), lambda: train_once(model.body, torch.ones(2)), steps=3)
    words = "Rank 0 ran out of memory at step 2, in step > forward > body > body.1."
    stats = load(RankDir(tmp_path / "rank0"))
    assert (stats.header["fatal"], stats.failure) == (True, words)
    assert [sample.left_open for sample in stats.samples] == [[] for step in sampled if step < 3]
    assert words in caplog.text
    assert "ran out of memory" in (tmp_path / "rank0" / "scope_stats.html").read_text()


@pytest.mark.parametrize(("sampled", "place"), [((2,), "step > forward > Sequential > 1"), ((1,), "step > forward")])
def test_the_files_as_a_kill_would_leave_them_name_the_scope(tmp_path, sampled, place):
    model = nn.Sequential(nn.Linear(2, 2), Glutton())
    model[1].act = lambda: shutil.copytree(tmp_path / "live", tmp_path / "killed")
    run_steps(scope_stats(tmp_path / "live", model, sampled), lambda: train_once(model, torch.ones(2)), steps=2)
    assert load(RankDir(tmp_path / "killed" / "rank0")).failure.startswith(
        f"Rank 0 was last seen at step 2, in {place}. "
    )
    assert load(RankDir(tmp_path / "live" / "rank0")).failure is None


def test_a_resume_keeps_earlier_samples_and_replaces_those_it_takes_again(tmp_path):
    run_steps(scope_stats(tmp_path, nn.Identity(), (1, 2)), lambda: megabytes(1), steps=2)
    with (tmp_path / "rank0" / "scope_stats.jsonl").open("a") as file:
        file.write('{"phase": "beg')
    run_steps(scope_stats(tmp_path, nn.Identity(), (1, 2), done=1), lambda: megabytes(3), done=1)
    assert [(each.step, each.root.allocated) for each in load(RankDir(tmp_path / "rank0")).samples] == [
        (1, MB),
        (2, 3 * MB),
    ]

import queue
import shutil
import threading
from unittest.mock import Mock

import pytest
import torch

from harness.errors import UserError
from harness.losses.draft.feature_cache import FeatureCache, FeatureFile, FeatureRequest
from harness.losses.draft.target import Target
from tests.support.launch import write_lines
from tests.support.scenarios import settings_of, train


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Two epochs of six examples. Returns the losses, and how many examples the target ran on."""
    data = write_lines(tmp_path / "a.jsonl", [{"text": f"Text number {n}" + "!" * n} for n in range(8)])
    common = [data, f"data.cache_dir='{tmp_path}'", "data.eval_fraction=0.5", "data.eval_max_examples=2"]
    seen, compute = [], Target._run
    monkeypatch.setattr(Target, "_run", lambda self, batch: seen.append(len(batch.index)) or compute(self, batch))

    def run(*overrides):
        seen.clear()
        numbers = train(settings_of(*common, "train.epochs=2", "loss.decode_prompts=0", *overrides)).numbers
        return [each[key] for each in numbers for key in ("train/loss", "eval/loss") if key in each], sum(seen)

    return run


@pytest.mark.parametrize("method", ["loss=dspark", "loss=dflash"])
def test_later_epochs_and_jobs_skip_the_target_and_get_the_same_losses(run, method):
    plain, without_cache = run(method)
    first, filling = run(method, "loss.feature_cache=true")
    second, reading = run(method, "loss.feature_cache=true", "collator=padded")
    assert (without_cache, filling, reading) == (16, 8, 0)
    assert first == pytest.approx(plain, rel=1e-5)
    assert second == pytest.approx(plain, rel=1e-5)


def test_other_taps_get_their_own_cache(run):
    run("loss.feature_cache=true")
    assert run("loss.feature_cache=true", "loss.target_layer_ids=[1]")[1] == 8


def test_a_damaged_entry_is_computed_again(run, tmp_path):
    whole, _ = run("loss.feature_cache=true", "collator=single")
    (path,) = tmp_path.glob("features-*/*/train.bin")
    with path.open("r+b") as file:
        file.seek(100)
        file.write(b"\xff" * 16)
    assert run("loss.feature_cache=true", "collator=single") == (whole, 1)


def test_the_size_is_stated_and_a_full_disk_refused(run, monkeypatch, caplog):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr("harness.losses.draft.feature_cache.shutil.disk_usage", lambda _: usage)
    with caplog.at_level("INFO", "harness"), pytest.raises(UserError, match=r"feature cache needs .* data\.cache_dir"):
        run("loss.feature_cache=true")
    assert "Feature cache: 0.00 GB" in caplog.text


def test_a_run_announces_every_read_and_touches_the_file_only_in_the_background(run, monkeypatch):
    def spy(owner, name, note):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, **named: note(*given) or real(*given, **named))

    threads, announced = set(), []
    for name in ("read", "write"):
        spy(FeatureFile, name, lambda *_, name=name: threads.add((name, threading.current_thread().name)))
    spy(FeatureCache, "read", lambda cache, request: announced.append(list(cache._expected)[:1] == [request]))
    run("loss.feature_cache=true", "collator=single")
    assert threads == {("read", "feature-cache_0"), ("write", "feature-cache_0")}
    assert announced == [True] * 16


def cache_of(file, report=None):
    requests = [FeatureRequest(True, (index,), (), 1) for index in range(4)]
    return FeatureCache({True: file}, torch.device("cpu"), report), requests


def test_reads_run_one_micro_batch_ahead_and_survive_a_change_of_order():
    def settled():
        cache._thread.submit(int).result()
        return [each.args[0][0] for each in file.read.call_args_list]

    cache, requests = cache_of(file := Mock(read=Mock(side_effect=lambda indices, *_, **__: indices)))
    for request in requests:
        cache.expect(request)
    assert settled() == [0]
    assert (cache.read(requests[0]), settled()) == ((0,), [0, 1])
    assert [cache.read(requests[3]), cache.read(requests[2])] == [(3,), (2,)]


def test_a_slow_write_blocks_nothing_and_its_error_is_reported_once():
    def write(*_):
        assert go.wait(20)
        raise OSError("gone")

    go, errors = threading.Event(), queue.Queue()
    cache, requests = cache_of(Mock(write=write, read=Mock(side_effect=ValueError("unreadable"))), errors.put)
    for request in requests[:2]:
        cache.write(request, torch.zeros(1, 1))
    go.set()
    with pytest.raises(ValueError, match="unreadable"):
        cache.read(requests[0])
    assert (str(errors.get_nowait()), errors.empty()) == ("gone", True)

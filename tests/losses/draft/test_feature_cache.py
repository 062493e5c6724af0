import shutil

import pytest

from harness.errors import UserError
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

"""DPO's reference pass: its batches, and the parts in which it is saved."""

import shutil

import numpy as np
import pytest

from harness.config.check import check
from harness.distributed.world import World
from harness.losses.policy import reference
from harness.run.build import build_trainer, prepare_data
from harness.run.config import Config
from tests.support.launch import write_lines
from tests.support.scenarios import settings_of, train_all


@pytest.fixture
def job(tmp_path):
    records = [{"prompt": f"Say {n}.", "chosen": "Yes" + "!" * (n * 5 % 13), "rejected": "No way."} for n in range(13)]
    data = [write_lines(tmp_path / "pairs.jsonl", records), f"data.cache_dir='{tmp_path}'", "data.eval_fraction=0"]
    return ["loss=dpo", *data, "loader.batch_size=4", "train.epochs=1"]


@pytest.fixture
def passes(monkeypatch):
    """The pairs of each forward pass."""
    seen, score = [], reference._ReferenceScorer._score
    monkeypatch.setattr(reference._ReferenceScorer, "_score", lambda self, ps: seen.append(ps) or score(self, ps))
    return seen


def start(*overrides):
    config = check(Config, settings_of(*overrides))
    build_trainer(config, prepare_data(config, World()))


def cached(folder, *, delete=True):
    (path,) = folder.glob("reference-*/*-train.npz")
    with np.load(path) as archive:
        sums = archive["sums"]
    if delete:
        shutil.rmtree(path.parent)
    return sums


def test_batches_keep_to_the_runs_limits_and_give_each_pair_its_own_sums(job, passes, tmp_path):
    start(*job, "collator=single")
    assert list(map(len, passes)) == [1] * 13
    alone, longest = cached(tmp_path), max(len(document.ids) for document in passes[0][0].documents)
    for limits, sizes in {
        "collator=packed": [4, 4, 4, 1],
        "collator=padded loader.micro_batch_size=3": [3, 3, 3, 3, 1],
        f"collator=padded collator.max_tokens={4 * longest}": [2] * 6 + [1],
        f"collator=packed collator.max_tokens={4 * longest}": [2] * 6 + [1],
    }.items():
        passes.clear()
        start(*job, *limits.split())
        assert list(map(len, passes)) == sizes
        np.testing.assert_allclose(cached(tmp_path), alone, rtol=1e-5)


def test_a_killed_pass_keeps_its_parts_and_ends_with_the_same_values(job, passes, tmp_path, monkeypatch):
    def progress(_task, done, _total):
        if done == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(reference, "_PASSES_PER_PART", 2)
    start(*job)
    whole, batches = cached(tmp_path), [[pair.index for pair in pairs] for pairs in passes]
    with monkeypatch.context() as patch:
        patch.setattr(reference, "progress", progress)
        with pytest.raises(KeyboardInterrupt):
            start(*job)
    assert np.isfinite(cached(tmp_path, delete=False)).all(axis=1).sum() == 8
    passes.clear()
    start(*job)
    assert [[pair.index for pair in pairs] for pairs in passes] == batches[2:]
    np.testing.assert_array_equal(cached(tmp_path), whole)


def test_a_value_that_another_job_stored_first_is_taken_over(tmp_path):
    path, nan = tmp_path / "sums.npz", np.nan
    reference._merge_into(path, np.array([[1, 1], [nan, nan]], np.float32))
    reference._merge_into(path, ours := np.array([[2, 2], [3, 3]], np.float32))
    assert ours.tolist() == reference._read(path, 2).tolist() == [[1, 1], [3, 3]]


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_three_ranks_store_the_same_bits_as_one(job, tmp_path, parallel):
    """Four batches, so two ranks have none in the second round."""
    start(*job)
    alone = cached(tmp_path)
    train_all({"dpo": settings_of(*job, f"parallel={parallel}")}, 3, tmp_path)
    np.testing.assert_array_equal(cached(tmp_path), alone)

"""The estimate and the start-up check of memory know where a draft's target runs."""

import pytest
import torch

from harness.errors import UserError
from harness.estimate.fake import FakeWorld
from harness.estimate.search import cheapest_fit
from harness.estimate.step import estimate
from harness.models.source import ModelSource
from harness.models.tiny import tiny_tokenizer
from harness.run import footprint
from harness.run.spec import load_config
from tests.support.families import family_model

DEPTH = 12
MODEL = family_model("llama", num_hidden_layers=DEPTH, intermediate_size=512)
LAYERS = 2 * sum(weight.numel() for weight in MODEL.model.layers.parameters())  # bytes in bfloat16
MATRICES = 2 * 2 * MODEL.lm_head.weight.numel()


@pytest.fixture
def job(tmp_path):
    MODEL.config.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    return [
        "loss=dflash",
        f"model.name='{tmp_path}'",
        "data.max_length=16",
        "loader.batch_size=1",
        "loss.num_anchors=1",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "layers"),
    [("sharded", 1 / 4), ("sharded parallel=hsdp parallel.shard_size=2", 1 / 2), ("vllm", 0)],
)
def test_a_rank_is_counted_its_part_of_the_layers_and_both_matrices(job, target, layers):
    found = estimate(load_config([*job, *f"target={target}".split()]), 4)
    assert found.parts["frozen_target"] == pytest.approx(layers * LAYERS + MATRICES, abs=LAYERS / 200)
    assert len(found.host_syncs) == 1


@pytest.mark.slow
def test_a_target_that_does_not_fit_is_sharded(job):
    first = estimate(load_config(job), 8)
    remedy = cheapest_fit(load_config, job, first, 0.99 * first.parts["frozen_target"])
    assert (remedy.ranks, remedy.overrides[-1]) == (8, "target=sharded")


def test_the_start_up_check_offers_each_kind_that_fits(job, monkeypatch):
    def check(room, *overrides):
        config = load_config([*job, *overrides])
        trained = 16 * config.loss.sizes(source := ModelSource(config.model)).trained
        monkeypatch.setattr(footprint, "memory_per_rank", lambda _: trained + room)
        footprint.check_memory(config, source, FakeWorld(device=torch.device("meta")), torch.bfloat16)

    monkeypatch.setattr(FakeWorld, "dp_size", 4)
    with pytest.raises(UserError, match=r"Use target=sharded, or target=vllm"):
        check(LAYERS // 2)
    check(LAYERS // 2, "target=sharded")
    with pytest.raises(UserError, match=r"Use target=sharded target\.shard_size=null"):
        check(LAYERS // 2, "target=sharded", "target.shard_size=2")
    check(MATRICES, "target=vllm")
    with pytest.raises(UserError, match=r"4 ranks cannot form groups of 3\. Set target\.shard_size to 2 or 4"):
        check(LAYERS, "target=sharded", "target.shard_size=3")

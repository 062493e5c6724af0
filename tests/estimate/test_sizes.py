"""Counts and bytes at the shapes of real models, on CUDA's code path."""

import re

import pytest

from harness.config.compose import CONF, without_required_keys
from harness.estimate.step import estimate
from harness.run.spec import load_config
from tests.support.launch import ROOT

pytestmark = pytest.mark.slow

SFT = "loss=sft parallel=fsdp collator.max_tokens=8192 data.max_length=8192 loss.activation_checkpointing=true"
QWEN3_8B_PARAMETERS = 8_190_735_360
# recipe: the shape of its model, and the ranks and GB that its first lines promise
RECIPES = {
    "dspark_qwen3_4b": ("qwen3_4b", 8, 40),
    "dspark_qwen3_8b": ("qwen3_8b", 8, 80),
    "eagle3_qwen3_8b": ("qwen3_8b", 8, 40),
    "dpo_tulu3_7b": ("olmo2_7b", 8, 40),
    "sft_chat": ("qwen3_8b", 8, 40),
    "sft_70b": ("llama3_70b", 64, 80),
    "dinov2_vits16": (None, 8, 16),
    "dinov2_vitl14": (None, 32, 40),
    "dinov3_vitl16": (None, 256, 24),
}


def sized(overrides, shape, ranks):
    model = [f"model.name='{ROOT / 'scripts/bench/shapes' / shape}'"] if shape else []
    with without_required_keys():
        return estimate(load_config([*overrides.split(), *model]), ranks)


def test_sft_of_qwen3_8b_on_eight_ranks():
    found = sized(f"{SFT} loader.batch_size=16", "qwen3_8b", 8)
    assert (found.micro_batches, found.micro_batch["tokens"]) == (2, 8192)
    assert found.peak_bytes < 40e9
    assert [sync["count"] for sync in found.host_syncs] == [1]
    assert found.parts["weights"] == pytest.approx(4 * QWEN3_8B_PARAMETERS / 8, rel=1e-3)
    # Per micro-batch: at most two gathers in bfloat16, and one reduction in float32.
    assert found.collective_bytes["all_gather"] <= 2 * (2 * 2 * QWEN3_8B_PARAMETERS)
    assert found.collective_bytes["reduce_scatter"] == 2 * 4 * QWEN3_8B_PARAMETERS
    # The embedding, the output matrix and three layers: no layer's copy outlives its use.
    assert found.parts["gather_buffers"] < 2 * (2 * 151_936 * 4096 + 3 * 193e6)


def test_domino_for_qwen3_8b_needs_under_25_gb_beside_its_target():
    shape = "loss.num_layers=5 loss.num_anchors=256 loss.block_size=16 loss.gru_hidden_dim=1024 loss.emb_dim=256"
    found = sized(f"loss=domino {shape} data.max_length=768 loader.batch_size=2", "qwen3_8b", 1)
    assert (found.micro_batches, found.micro_batch["tokens"]) == (1, 2 * 768)
    assert found.parts["frozen_target"] == pytest.approx(2 * QWEN3_8B_PARAMETERS, rel=1e-3)
    assert found.peak_bytes - found.parts["frozen_target"] <= 25e9
    assert [sync["count"] for sync in found.host_syncs] == [1]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_fits_the_hardware_that_it_names_with_a_tenth_to_spare(recipe):
    shape, ranks, memory = RECIPES[recipe]
    found = sized(f"experiment={recipe}", shape, ranks)
    text = (CONF / "experiment" / f"{recipe}.yaml").read_text()
    (said,) = re.findall(rf"(\d+) GB a rank on {ranks} GPUs, so {memory} GB cards will do", text)
    assert found.peak_bytes / 1e9 == pytest.approx(int(said), abs=1)
    assert found.peak_bytes < 0.9 * memory * 1e9
    assert [sync["count"] for sync in found.host_syncs] == [1]

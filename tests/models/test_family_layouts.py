"""The same gradient on any layout, for current families, mixtures of experts, LoRA and a second model."""

import numpy as np
import pytest

from harness.config.compose import Composer
from tests.support.families import save_family
from tests.support.launch import ROOT, write_lines
from tests.support.scenarios import train_all

pytestmark = pytest.mark.slow

LORA, CHECKPOINTED, BF16 = "adapter=lora", "loss.activation_checkpointing=true", "train.precision=bf16"
EXPERTS = "adapter.target_parameters=[experts.gate_up_proj,experts.down_proj]"
CASES = {
    "experts": ("gpt_oss", "loss=sft", "loss.balance_weight=1", CHECKPOINTED),
    "experts-dpo": ("qwen3_5_moe", "loss=dpo", "loss.balance_weight=1"),
    "experts-lora": ("mixtral", "loss=dpo", LORA, EXPERTS, "loss.balance_weight=1"),
    "router-bias": ("deepseek_v3", "loss=sft"),
    "nested": ("gemma4", "loss=sft", CHECKPOINTED),
    "capped-dpo": ("gemma2", "loss=dpo", "loss.reference={other}"),
    "biased": ("phi", "loss=sft"),
    "shared-layers": ("zamba2", "loss=sft"),
    "lora": ("gemma3", "loss=sft", LORA, CHECKPOINTED),
    "lora-bf16": ("llama", "loss=sft", LORA, BF16),
    "distil": ("granite", "loss=distil", "loss.teacher={other}", "loss.shard_teacher=true", LORA),
}
# Steps hold 5, 5 and 1 examples, so the last leaves all ranks but one empty.
LAYOUTS = {"ddp-by-1": ["loader.micro_batch_size=1"], "fsdp": ["parallel=fsdp", "collator=padded"]}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("families"), np.random.default_rng(0)
    texts = ["".join(rng.choice(list("abcde "), rng.integers(2, 15))) + "." for _ in range(45)]
    records = [dict(zip(("prompt", "chosen", "rejected"), texts[at::15], strict=True)) for at in range(15)]
    common = [write_lines(folder / "pairs.jsonl", records), "data.eval_fraction=0.5", "data.eval_max_examples=4"]
    common += ["train.device=cpu", "loader.batch_size=5", "train.epochs=1", "optim.lr=1e-5", "optim.eps=1e-3"]
    other = save_family(folder / "other", "llama", vocab_size=270).removeprefix("model.name=")
    composer, alone, spread = Composer(config_dir=str(ROOT / "examples/own/conf")), {}, {}
    for case, (family, *overrides) in CASES.items():
        job = [*common, save_family(folder / case, family), *(each.format(other=other) for each in overrides)]
        job += ["optim.lr=1e-2"] * (LORA in job and BF16 not in job)  # so that B moves, and A gets a gradient
        for layout, changes in {"alone": [], **LAYOUTS}.items():
            settings = composer.compose([*job, *changes, f"data.cache_dir='{folder / layout}'"])
            (alone if layout == "alone" else spread)[f"{case}/{layout}"] = settings
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples/own")
        patch.setattr("tests.support.launch.ROOT", f"{ROOT}:{ROOT / 'examples/own'}")
        return train_all(alone, 1, folder) | train_all(spread, 3, folder)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", CASES)
def test_gradients_and_metrics_agree(runs, case, layout):
    ours, expected, tolerance = runs[f"{case}/{layout}"], runs[f"{case}/alone"], 3e-2 if "bf16" in case else 1e-4
    assert len(expected.gradients) == 3
    for found, wanted in zip(ours.gradients, expected.gradients, strict=True):
        assert 0 < wanted.norm() > (found - wanted).norm() / tolerance
    for found, wanted in zip(ours.numbers, expected.numbers, strict=True):
        names = [name for name in wanted if name.startswith(("train/", "eval/")) and "reward_accuracy" not in name]
        assert {name: found[name] for name in names} == pytest.approx(
            {name: wanted[name] for name in names}, rel=tolerance, abs=tolerance
        )


def test_each_experts_load_is_logged_with_or_without_a_balance_loss(runs):
    for case, has_loss in (("experts", True), ("router-bias", False)):
        last = runs[f"{case}/fsdp"].numbers[-1]
        for part in ("train", "eval"):
            assert sum(last[f"{part}/expert_load_{expert}"] for expert in range(1, 5)) == pytest.approx(1)
            assert (f"{part}/balance" in last) == has_loss
        assert last["eval/expert_imbalance"] > 1
    last = runs["experts/fsdp"].numbers[-1]
    assert last["train/loss"] == pytest.approx(last["train/cross_entropy"] + last["train/balance"])

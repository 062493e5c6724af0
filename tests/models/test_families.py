"""Current families against transformers' own loss, gradient and logits; and the refusal of what would be wrong."""

import logging

import pytest
import torch
from torch.testing import assert_close

from harness.data.collators import PackedCollator, PaddedCollator, SingleCollator
from harness.distributed.world import World
from harness.errors import UserError
from harness.models.language_model import LanguageModel
from harness.run.build import build_trainer, prepare_data
from harness.run.spec import load_config
from scripts.families.trial import Trial
from tests.support.families import family_model, save_family
from tests.support.launch import write_lines
from tests.support.text import random_examples

QUICK = {"gemma2": "packed", "gpt_oss": "packed", "qwen3_5": "padded"}
SLOW = {
    **dict.fromkeys(["gemma3", "gemma4", "granite", "phi", "cohere2", "mixtral", "deepseek_v3", "qwen3_vl"], "packed"),
    **dict.fromkeys(["qwen3_5_moe", "granitemoehybrid", "lfm2", "mamba2", "llama4", "bloom", "inkling_text"], "padded"),
    "deepseek_v32": "single",
}


@pytest.mark.parametrize("family", [*QUICK, *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW)])
def test_a_family_trains_exports_and_decodes_as_transformers_has_it(family, tmp_path):
    result = Trial(family, tmp_path).run()
    assert result.outcomes == dict.fromkeys(["training", "export", "lora", "decoding"], "ok"), result.reasons
    assert result.collator == (QUICK | SLOW)[family]


def test_the_survey_sees_a_dropped_cap(tmp_path, monkeypatch):
    monkeypatch.setattr("harness.losses.policy.head.cap_slope", lambda logits, cap: 1.0)
    result = Trial("gemma2", tmp_path).run()
    assert (result.outcomes, result.reasons["training"][:20]) == ({"training": "wrong"}, "the gradient differs")


def checked(model, *, packs=False):
    wrapped = LanguageModel(model, "NAME")
    wrapped.check(packs=packs)
    return wrapped


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("bert", {"is_decoder": False}, "depends on the tokens after it"),
        ("dory", {}, "output layer is not a plain linear one"),
        ("prophetnet", {}, "logits are not its output layer's"),
    ],
)
def test_a_family_that_would_be_wrong_is_refused_by_name(family, changes, reason):
    with pytest.raises(UserError, match=f"NAME is a {family} model, which Lockstep cannot use: .*{reason}"):
        checked(family_model(family, **changes))


def test_a_cap_that_the_config_does_not_state_is_found(monkeypatch):
    monkeypatch.setattr("harness.models.language_model.logit_cap", lambda _: None)
    with pytest.raises(UserError, match="logits are not"):
        checked(family_model("gemma2"))


def test_output_weight_gives_the_logits_or_is_refused():
    batch = SingleCollator()(random_examples([7]))
    scaled = checked(family_model("granite", logits_scaling=3.0))
    assert_close(scaled(batch) @ scaled.output_weight.T, scaled.model(batch.input_ids).logits[0])
    for family in ("gemma2", "phi"):
        with pytest.raises(UserError, match=r"use `model\.logits\(hidden\)`"):
            _ = checked(family_model(family)).output_weight


def test_generate_works_between_packed_passes():
    model, own, ids = checked(family_model("llama"), packs=True), family_model("llama"), torch.tensor([[5, 6, 7]])
    model.wrap_layers(checkpointed=True)
    hidden = model(PackedCollator(99, False)(random_examples([5, 4])))
    assert torch.equal(*(each.generate(ids, max_new_tokens=5, do_sample=False) for each in (model.model, own)))
    hidden.sum().backward()  # whose second pass through the layers is packed again
    assert model.layers[0].self_attn.q_proj.weight.grad.any()


LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}


@pytest.mark.parametrize(
    ("family", "changes", "collator", "reason"),
    [
        ("lfm2", {}, PaddedCollator, "would leak into the next in its conv layers"),
        ("bloom", {}, PaddedCollator, "cannot pack documents"),  # which only the probe finds
        (
            "phi3",
            {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 9},
            SingleCollator,
            "longer than 9",
        ),
    ],
)
def test_another_collator_is_chosen_and_announced(family, changes, collator, reason, tmp_path, caplog):
    data = write_lines(tmp_path / "text.jsonl", [{"text": f"{number} and so on, and on"} for number in range(9)])
    config = load_config(["loss=sft", save_family(tmp_path / "model", family, **changes), data, "data.max_length=32"])
    with caplog.at_level(logging.WARNING):
        trainer = build_trainer(config, prepare_data(config, World()))
    assert {type(feed.loader.collator) for feed in (trainer.training, trainer.held_out)} == {collator}
    assert caplog.text.count(reason) == 1


def test_a_nested_model_holds_and_saves_only_its_text_model(tmp_path):
    config = load_config(["loss=sft", save_family(tmp_path, "gemma3")])
    loss = config.loss.build(prepare_data(config, World()))
    assert not [name for name, _ in loss.named_parameters() if "vision_tower" in name]
    assert all("language_model" in name or "lm_head" in name for name in loss.state_dict())

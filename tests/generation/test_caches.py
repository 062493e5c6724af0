"""Each family gets the fastest cache that gives its own tokens, and no cache that does not."""

import logging

import pytest
import torch

from harness.errors import UserError
from harness.generation.cache import OwnCache, Preallocated, Replayed, TokenByToken, Uncached
from harness.generation.probe import CachePlan, plan_generation, plan_rewinding
from harness.models.language_model import LanguageModel
from scripts.families.decoding import check_lossless
from tests.support.families import family_model

BATCHED, OWN = CachePlan(Preallocated, batches=True), CachePlan(OwnCache, batches=True)
ATTENTION = "gemma2 gemma3 gemma3n_text gemma4_text gpt_oss granite deepseek_v3 llama4_text"
HYBRIDS = "qwen3_5 qwen3_5_moe qwen3_next granitemoehybrid lfm2 falcon_h1 bamba nemotron_h zamba2 mamba2 deepseek_v4"
PLANS = {
    **dict.fromkeys(ATTENTION.split(), (Preallocated, BATCHED)),
    **dict.fromkeys(HYBRIDS.split(), (OwnCache, OWN)),
    "qwen4_text": (OwnCache, OWN),
    "minimax": (Replayed, CachePlan(OwnCache)),
    "jamba": (TokenByToken, OWN),
    "mamba": (TokenByToken, CachePlan(OwnCache)),
    "rwkv": (Uncached, CachePlan(Uncached)),
}
QUICK = {"gemma3n_text", "qwen3_5", "minimax", "mamba", "rwkv"}
FAMILIES = [pytest.param(family, marks=() if family in QUICK else pytest.mark.slow) for family in PLANS]


def loaded(family, dtype=torch.float32):
    model = LanguageModel(family_model(family).to(dtype), family)
    model.check(packs=False)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_decoding_is_lossless(family):
    rewinding, generation = check_lossless(loaded(family))
    assert (rewinding.kind, generation) == PLANS[family]


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_rounding_hides_no_wrong_cache_and_fails_no_right_one(family):
    model = loaded(family, torch.bfloat16)
    assert (plan_rewinding(model, "").kind, plan_generation(model, "")) == PLANS[family]


def test_an_ignored_recurrent_state_is_seen_at_any_tolerance(monkeypatch):
    monkeypatch.setattr("harness.generation.probe._FLOAT32_TOLERANCE", 1.0)
    assert plan_rewinding(loaded("mamba"), "").kind is TokenByToken


def test_a_model_that_ignores_its_cache_runs_without_one_and_says_so(monkeypatch, caplog):
    model = loaded("llama")
    forward = model.model.forward
    monkeypatch.setattr(model.model, "forward", lambda input_ids, **_: forward(input_ids, use_cache=False))
    assert check_lossless(model) == (CachePlan(Uncached), CachePlan(Uncached))
    warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert warnings == ["No cache works with llama, so each new token runs the whole text again."] * 2


def test_a_model_whose_output_depends_on_the_length_is_refused_by_name():
    model = loaded("llama")
    model.model.model.norm.register_forward_hook(lambda _norm, _inputs, output: output * output.shape[1])
    with pytest.raises(UserError, match=r"model.name=llama cannot be decoded.*Try this"):
        plan_rewinding(model, "Try this.")

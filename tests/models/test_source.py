import json

import pytest
import torch
from transformers import T5Config

from harness.errors import UserError
from harness.models.config import TINY, ModelConfig
from harness.models.source import ModelSource
from tests.support.families import family_model, save_family


def source(name):
    return ModelSource(ModelConfig(str(name), revision=None, trust_remote_code=False))


def test_a_failed_download_suggests_the_tiny_model(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"(?s)model\.name=nobody/nothing.*model=tiny"):
        _ = source("nobody/nothing").tokenizer


def test_the_tiny_model_ignores_the_seed_and_leaves_it_alone():
    weights = []
    for seed in (1, 2):
        before = torch.manual_seed(seed).get_state()
        weights.append(source(TINY).causal_lm(torch.float32).lm_head.weight)
        assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(*weights)


def test_a_folders_revision_follows_its_weights(tmp_path):
    save_family(tmp_path, "llama")
    before = source(tmp_path).revision
    assert source(tmp_path).revision == before
    replaced = family_model("llama")
    replaced.lm_head.weight.data[0, 0] += 1
    replaced.save_pretrained(tmp_path)
    assert source(tmp_path).revision != before


def test_pickled_weights_are_not_loaded(tmp_path):
    save_family(tmp_path, "llama")
    (tmp_path / "model.safetensors").unlink()
    torch.save(family_model("llama").state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="safetensors format"):
        source(tmp_path).causal_lm(torch.float32)


def test_a_models_own_code_is_not_run_unasked(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    with pytest.raises(UserError, match=r"model\.trust_remote_code=true"):
        _ = source(tmp_path).config


def test_missing_weights_are_not_left_random(tmp_path):
    family_model("llama", tie_word_embeddings=False).base_model.save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"no weights for lm_head\.weight"):
        source(tmp_path).causal_lm(torch.float32)


def test_a_folder_without_a_tokeniser_is_named(tmp_path):
    family_model("qwen2").save_pretrained(tmp_path)
    with pytest.raises(UserError, match="tokeniser"):
        _ = source(tmp_path).tokenizer


def test_a_model_that_is_no_decoder_is_refused(tmp_path):
    T5Config().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="not a plain decoder"):
        _ = source(tmp_path).config

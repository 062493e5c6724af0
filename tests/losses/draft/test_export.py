import itertools
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoTokenizer, Qwen3Config

from harness.config.check import check
from harness.distributed.world import World
from harness.errors import UserError
from harness.losses.draft.export import export_draft, first_layout
from harness.losses.draft.files import load_draft
from harness.losses.draft.layouts import LAYOUTS
from harness.losses.draft.server_commands import commands, instructions
from harness.losses.draft.servers import LLAMA_CPP, SGLANG, VLLM
from harness.models.source import ModelSource
from harness.models.tiny import tiny_tokenizer
from harness.run.build import prepare_data
from harness.run.config import Config
from tests.losses.draft.small import KINDS, local_source, random_draft, saved
from tests.support.families import family_model
from tests.support.oracles import ORACLES
from tests.support.scenarios import settings_of

SUBSET = [0, 2, 3, 7, 100, 263]
EAGLE3 = [(kind, tokens) for kind in KINDS if "eagle3" in kind for tokens in (None, SUBSET)]
HOLDS = {
    "sglang": [*((kind, None) for kind in KINDS), *EAGLE3],
    "deepspec": [("dspark", None), ("dspark_gated", None), ("dspark_rnn", None)],
    "speculators": [*itertools.product(["dflash", "dspark"], [None, SUBSET]), ("dflash2", None), *EAGLE3],
    "llama.cpp": [*itertools.product(["dflash", "dspark"], [None, SUBSET]), ("dflash2", None)],
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return local_source(tmp_path_factory.mktemp("target"), "qwen3", head_dim=8, tie_word_embeddings=True)


def export(tmp_path, source, layout, kind="dspark", tokens=None):
    draft = random_draft(kind, source.config, tokens=tokens)
    return draft, export_draft(saved(draft, tmp_path / "run"), layout, source, 9, tmp_path / "out")


@pytest.mark.parametrize("tokens", [None, SUBSET], ids=["all", "subset"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_draft_back_or_names_those_that_can(tmp_path, source, layout, kind, tokens):
    able = [other for other in LAYOUTS if (kind, tokens) in HOLDS[other]]
    if layout in able:
        draft, _ = export(tmp_path, source, layout, kind, tokens)
        loaded = load_draft(tmp_path / "out")
        assert replace(loaded.architecture, num_target_layers=3) == draft.architecture
        assert_close(loaded.state_dict(), draft.state_dict(), rtol=0, atol=0)
        assert first_layout(tmp_path / "run", source) == able[0]
    else:
        with pytest.raises(UserError, match="cannot hold") as refusal:
            export(tmp_path, source, layout, kind, tokens)
        assert [other for other in LAYOUTS if f"--layout {other}" in str(refusal.value)] == able
        assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_deepspec_carries_the_targets_matrices(tmp_path, source):
    export(tmp_path, source, "deepspec")
    weights, model = load_file(tmp_path / "out" / "model.safetensors"), source.causal_lm(torch.float32)
    assert torch.equal(weights["embed_tokens.weight"], model.get_input_embeddings().weight)
    assert torch.equal(weights["lm_head.weight"], model.lm_head.weight)


def test_llama_cpp_is_told_what_its_converter_would_get_wrong(tmp_path, source):
    window = {"sliding_window": 5, "sliding_layers": (0, 1), "causal_layers": (0, 1)}
    draft = random_draft("dflash", source.config, tokens=SUBSET, **window)
    export_draft(saved(draft, tmp_path / "run"), "llama.cpp", source, 9, out := tmp_path / "out")
    config = json.loads((out / "config.json").read_text())
    assert config["architectures"] == ["DSparkDraftModel"]
    assert [config[key] for key in ("sample_from_anchor", "is_causal", "input_embedding_scale")] == [False, True, 1]
    assert len(load_file(out / "model.safetensors")["lm_head.weight"]) == len(SUBSET)
    assert load_draft(out).architecture == draft.architecture


def test_speculators_carries_a_draft_vocabulary_as_vllm_reads_it(tmp_path, source):
    (command,) = commands(VLLM, export(tmp_path, source, "speculators", "dflash", SUBSET)[1])
    weights = load_file(tmp_path / "out" / "model.safetensors")
    assert (weights["d2t"] + torch.arange(len(SUBSET))).tolist() == weights["t2d"].nonzero()[:, 0].tolist() == SUBSET
    assert torch.equal(weights["lm_head.weight"], source.causal_lm(torch.float32).lm_head.weight[SUBSET])
    assert command[:3] == ["vllm", "serve", source.name]
    assert json.loads(command[command.index("--speculative-config") + 1]) == {
        "method": "dflash",
        "model": str(tmp_path / "out"),
        "num_speculative_tokens": 3,
    }


@pytest.mark.parametrize("layout", ["sglang", "deepspec", "speculators"])
@pytest.mark.parametrize(
    ("stored", "asked", "served"),
    [
        ("bfloat16", None, None),
        ("float32", None, "bfloat16"),
        ("bfloat16", "float32", "bfloat16"),
        ("bfloat16", "float16", "float16"),
    ],
)
def test_an_export_has_the_targets_dtype_and_its_server_one_for_both(tmp_path, layout, stored, asked, served):
    family_model("llama").to(getattr(torch, stored)).save_pretrained(tmp_path / "target")
    target, out = local_source(tmp_path / "target"), tmp_path / "out"
    draft = random_draft("dspark", target.config, tokens=SUBSET if layout == "speculators" else None)
    exported = export_draft(saved(draft, tmp_path / "run"), layout, target, 9, out, asked)
    config, weights = json.loads((out / "config.json").read_text()), load_file(out / "model.safetensors")
    backbone, dtype = config.get("transformer_layer_config", config), getattr(torch, asked or stored)
    assert config["dtype"] == backbone["dtype"] == (asked or stored)
    assert {weight.dtype for name, weight in weights.items() if name not in ("d2t", "t2d")} == {dtype}
    assert torch.equal(weights["fc.weight"], draft.fc.weight.to(dtype))
    for server in (SGLANG, VLLM):
        assert dict(itertools.pairwise(commands(server, exported)[0])).get("--dtype") == served
    assert backbone["rope_theta"] == Qwen3Config.from_dict(backbone).rope_parameters["rope_theta"] == 500


def test_a_runs_own_export_keeps_float32_but_names_the_targets_dtype(tmp_path):
    family_model("gemma2").bfloat16().save_pretrained(tmp_path / "target")
    tiny_tokenizer().save_pretrained(tmp_path / "target")
    config = check(Config, settings_of(f"model.name='{tmp_path}/target'"))
    context = prepare_data(config, World())
    loss = config.loss.build(context)
    loss.export(loss.state_dict(), tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "bfloat16"
    assert_close(load_draft(tmp_path).state_dict(), loss.draft.state_dict(), rtol=0, atol=0)


def test_gemmas_scaled_embeddings_are_mentioned(tmp_path):
    source = local_source(tmp_path / "target", "gemma4_text")
    said = instructions(export(tmp_path, source, "sglang")[1])
    assert "scaled embeddings" in said
    assert "llama.cpp needs --layout llama.cpp" in said


def test_a_weight_that_overflows_is_refused(tmp_path, source):
    draft = random_draft("dflash", source.config)
    draft.fc.weight.data[0, 0] = 1e5
    with pytest.raises(UserError, match=r"fc\.weight has values too large for float16"):
        export_draft(saved(draft, tmp_path / "run"), "sglang", source, 9, tmp_path / "out", "float16")


def assert_says_the_same(ours, theirs):
    for key in ours.keys() - {"lockstep", "rope_theta", "verifier", "proposal_methods"}:
        if isinstance(ours[key], dict):
            assert_says_the_same(ours[key], theirs[key])
        else:
            assert ours[key] == theirs.get(key, True if key == "sample_from_anchor" else None), key


@pytest.mark.parametrize("peers", sorted(ORACLES.glob("drafts/*/config.*.json")), ids=lambda path: path.stem)
def test_configs_agree_with_those_that_the_peers_write(tmp_path, peers):
    theirs = json.loads(peers.read_text())
    target = local_source(ORACLES / "drafts" / "target")
    export_draft(peers.parent, peers.suffixes[0][1:], target, theirs.get("num_anchors", 1), tmp_path / "out")
    assert_says_the_same(json.loads((tmp_path / "out" / "config.json").read_text()), theirs)

    ours = load_draft(tmp_path / "out").architecture
    shutil.copyfile(peers, tmp_path / "out" / "config.json")
    assert load_draft(tmp_path / "out").architecture == ours


def test_files_of_the_user_are_never_overwritten(tmp_path, source):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "config.json").write_text("mine")
    with pytest.raises(UserError, match="already exists"):
        export(tmp_path, source, "sglang")
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["mine"]


def test_speculators_cannot_read_gpt2(tmp_path):
    with pytest.raises(UserError, match="--layout sglang"):
        export(tmp_path, local_source(tmp_path / "target", "gpt2"), "speculators")


def test_the_server_is_given_the_template_that_the_draft_was_trained_with(tmp_path, source):
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}!")
    _, exported = export(tmp_path, ModelSource(replace(source.settings, chat_template=f"{tmp_path}/t.jinja")), "sglang")
    options = dict(
        itertools.pairwise(word for server in (SGLANG, VLLM, LLAMA_CPP) for word in commands(server, exported)[-1])
    )
    assert options["--tokenizer"] == options["--tokenizer-path"]
    tokenizer = AutoTokenizer.from_pretrained(options["--tokenizer"])
    assert tokenizer.apply_chat_template([{"role": "user", "content": "Q"}], tokenize=False) == "Q!"
    assert Path(options["--chat-template-file"]).read_text() == tokenizer.chat_template

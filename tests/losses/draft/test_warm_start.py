import json
import shlex
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from harness.distributed.world import World
from harness.errors import UserError
from harness.losses.draft.architecture import Eagle3Spec
from harness.losses.draft.export import export_draft
from harness.losses.draft.files import draft_folder, load_draft
from harness.losses.draft.layout_reader import read_config
from harness.models.source import ModelSource
from harness.run.build import prepare_data
from harness.run.spec import load_config
from tests.losses.draft.small import local_source, random_draft, saved
from tests.support.launch import write_lines


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return local_source(tmp_path_factory.mktemp("target"), "llama")


def refusal(folder, source, *overrides):
    """It comes before any data or weights are read."""
    config = load_config([f"model.name='{source.name}'", f"loss.warm_start='{folder}'", *overrides])
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError) as raised:  # noqa: PT012
        patch.delattr(ModelSource, "causal_lm")
        config.loss.load_data(None, ModelSource(config.model))
    return str(raised.value)


@pytest.mark.parametrize(
    ("layout", "kind", "options"),
    [
        ("sglang", "domino", {"causal_layers": (0, 1)}),
        ("sglang", "dflash2", {"sliding_window": 9, "sliding_layers": (1,)}),
        ("sglang", "eagle3.1", {"tokens": [0, 5, 200]}),
        ("deepspec", "dspark_gated", {}),
        ("speculators", "dflash", {"sliding_window": 9, "sliding_layers": (0, 1), "causal_layers": (0, 1)}),
        ("speculators", "dspark", {"tokens": [0, 5, 200]}),
        ("speculators", "eagle3_normed", {"sliding_window": 9, "sliding_layers": (0,), "window_from_anchor": True}),
    ],
)
def test_the_advised_overrides_start_from_the_saved_weights(tmp_path, source, layout, kind, options):
    draft, folder = random_draft(kind, source.config, **options), tmp_path / "out"
    export_draft(saved(draft, tmp_path / "run"), layout, source, 9, folder)
    advice = shlex.split(refusal(folder, source).partition("It fits with: ")[2])
    data = write_lines(tmp_path / "data.jsonl", [{"text": "some words to train on"}] * 4)

    config = load_config([f"model.name='{source.name}'", f"loss.warm_start='{folder}'", data, *advice])
    started = config.loss.build(prepare_data(config, World())).draft
    assert_close(started.state_dict(), draft.state_dict(), rtol=0, atol=0)
    assert replace(started.architecture, block_size=4) == draft.architecture
    assert started.architecture.block_size in (7, 8)


@pytest.fixture
def folder(tmp_path, source):
    return saved(random_draft("dspark", source.config), tmp_path / "draft")


def test_another_target_is_refused(tmp_path, folder):
    assert "hidden size of 32" in refusal(folder, local_source(tmp_path / "wide", "llama", hidden_size=64))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"layer_types": ["sliding_attention"] * 2}, "no sliding_window"),
        ({"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"rope_parameters": {"rope_theta": 1e6, "partial_rotary_factor": 0.5}}, "partial_rotary_factor is 0.5"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "yarn"),
        ({"dflash_config": {"target_layer_ids": []}}, "layers []"),
        ({"model_type": "gemma4_text"}, "model_type is gemma4_text"),
        ({"dflash_config": {"final_logit_softcapping": 30}}, "final_logit_softcapping is 30"),
        ({"dflash_config": {"a_new_option": True}}, "sets a_new_option"),
        ({"dflash_config": {"target_layer_ids": [0, 2]}}, "reads layer 2"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6}}, "yarn"),
        ({"dflash_config": {"markov_rank": 0}}, "neither DFlash nor DSpark"),
        ({"intermediate_size": 25}, "layers.0.mlp.down_proj.weight is [32, 24]"),
    ],
)
def test_a_draft_that_our_model_cannot_be_is_refused(folder, source, changes, words):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert words in refusal(folder, source)


def test_missing_damaged_and_pickled_weights_are_refused(folder, source):
    path = folder / "model.safetensors"
    save_file({name: weight.clone() for name, weight in load_file(path).items() if name != "fc.weight"}, path)
    assert "fc.weight is absent" in refusal(folder, source)
    path.write_bytes(path.read_bytes()[:100])
    assert "cannot be read" in refusal(folder, source)
    path.rename(folder / "pytorch_model.bin")
    assert "Pickled weights are not read" in refusal(folder, source)


def test_what_is_no_draft_is_refused(tmp_path, source):
    assert "is not a folder" in refusal(tmp_path / "absent", source)
    assert "has no key" in refusal(source.name, source)


SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}


@pytest.mark.parametrize(
    ("changes", "masks"),
    [
        ({"sliding_window": 9}, (None, (), False, ())),
        ({**SLIDING, "layer_types": None, "use_sliding_window": True, "max_window_layers": 1}, (9, (1,), False, (1,))),
        (SLIDING, (9, (0,), False, (0,))),
        ({**SLIDING, "is_causal": False}, (9, (0,), False, ())),
        ({"dflash_config": {"causal": True}}, (None, (), False, (0, 1))),
        ({"dflash_config": {"use_swa": True, "swa_window_size": 5}}, (5, (0, 1), False, ())),
        ({**SLIDING, "speculators_model_type": "dspark"}, (9, (0,), True, (0,))),
        ({**SLIDING, "speculators_model_type": "dspark", "sliding_window_non_causal": True}, (9, (0,), True, ())),
    ],
)
def test_masks_are_read_as_their_trainers_and_servers_mean_them(folder, changes, masks):
    shape = read_config(json.loads((folder / "config.json").read_text()) | changes)
    assert (shape.sliding_window, shape.sliding_layers, shape.window_from_anchor, shape.causal_layers) == masks


def test_an_eagle3_config_that_leaves_all_to_the_server_is_read():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 1}
    sizes |= {"vocab_size": 500, "draft_vocab_size": 100, "rms_norm_eps": 1e-5, "max_position_embeddings": 2048}
    shape = read_config({"architectures": ["LlamaForCausalLM"], "model_type": "llama", **sizes}, target_layers=32)
    named = read_config({"model_type": "llama", "target_layer_ids": [3, 9, 20], **sizes}, target_layers=32)
    assert named.target_layer_ids == (3, 9, 20)
    assert (shape.head, shape.target_layer_ids, shape.head_dim, shape.rope_theta) == (
        Eagle3Spec(),
        (1, 15, 28),
        16,
        1e4,
    )


def test_a_draft_with_an_embedding_of_its_own_is_refused(tmp_path, source):
    export_draft(
        saved(random_draft("eagle3", source.config), tmp_path / "run"), "speculators", source, 9, tmp_path / "out"
    )
    weights = {name: weight.clone() for name, weight in load_file(tmp_path / "out" / "model.safetensors").items()}
    save_file(
        weights | {"embed_tokens.weight": 1.1 * weights["embed_tokens.weight"]}, tmp_path / "out" / "model.safetensors"
    )
    job = [f"model.name='{source.name}'", f"loss.warm_start='{tmp_path}/out'", "loss.target_layer_ids=[0,1]"]
    config = load_config(["loss=eagle3", *job, write_lines(tmp_path / "data.jsonl", [{"text": "some words"}] * 4)])
    with pytest.raises(UserError, match=r"embed_tokens\.weight in .* is not the target's"):
        config.loss.build(prepare_data(config, World()))


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Makes a folder the newest commit of someone/draft, in an offline cache of the hub."""
    repository = tmp_path / "hub" / "models--someone--draft"
    (repository / "refs").mkdir(parents=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def add(folder, commit):
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs" / "main").write_text(commit)

    return add


def test_a_continued_run_checks_its_own_commit_and_not_the_newest(tmp_path, source, publish):
    publish(saved(random_draft("eagle3", source.config), tmp_path / "old"), "c" * 40)
    publish(saved(random_draft("dflash", source.config), tmp_path / "new"), "d" * 40)
    job = [f"model.name='{source.name}'", "loss.warm_start=someone/draft", "loss.target_layer_ids=[0,1]"]
    config = load_config(["loss=eagle3", *job, write_lines(tmp_path / "data.jsonl", [{"text": "some words"}] * 4)])
    with pytest.raises(UserError, match="another shape than the config"):
        prepare_data(config, World())
    pinned = {"loss.warm_start": {"name": "someone/draft", "revision": "c" * 40}}
    assert prepare_data(config, World(), pinned=pinned).source.companion_records() == pinned


def test_a_hub_id_is_read_at_one_commit_which_the_run_records(tmp_path, source, folder, publish):
    publish(folder, commit := "c" * 40)
    reader = ModelSource(source.settings)
    draft_folder("someone/draft", "loss.warm_start", reader)
    publish(saved(random_draft("eagle3", source.config), tmp_path / "new"), "d" * 40)
    found = load_draft(draft_folder("someone/draft", "loss.warm_start", reader))
    assert_close(found.state_dict(), load_draft(folder).state_dict())
    assert reader.companion_records() == {"loss.warm_start": {"name": "someone/draft", "revision": commit}}

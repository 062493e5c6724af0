import json
import shlex

import pytest
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from harness.distributed.world import World
from harness.errors import UserError
from harness.losses.draft.export import export_draft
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
    ("layout", "kind", "tokens"),
    [
        ("sglang", "domino", None),
        ("deepspec", "dspark_gated", None),
        ("speculators", "dflash", None),
        ("speculators", "dspark", [0, 5, 200]),
    ],
)
def test_the_advised_overrides_start_from_the_saved_weights(tmp_path, source, layout, kind, tokens):
    draft, folder = random_draft(kind, source.config, tokens=tokens), tmp_path / "out"
    export_draft(saved(draft, tmp_path / "run"), layout, source, 9, folder)
    advice = shlex.split(refusal(folder, source).partition("It fits with: ")[2])
    data = write_lines(tmp_path / "data.jsonl", [{"text": "some words to train on"}] * 4)

    config = load_config([f"model.name='{source.name}'", f"loss.warm_start='{folder}'", data, *advice])
    started = config.loss.build(prepare_data(config, World())).draft
    assert_close(started.state_dict(), draft.state_dict(), rtol=0, atol=0)
    assert started.architecture.rope_theta == draft.architecture.rope_theta
    assert started.architecture.block_size == config.loss.block_size != draft.architecture.block_size


@pytest.fixture
def folder(tmp_path, source):
    return saved(random_draft("dspark", source.config), tmp_path / "draft")


def test_another_target_is_refused(tmp_path, folder):
    assert "hidden size of 32" in refusal(folder, local_source(tmp_path / "wide", "llama", hidden_size=64))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"layer_types": ["sliding_attention"] * 2}, "sliding_attention"),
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

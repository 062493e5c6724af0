"""Which server loads which draft, and with which command."""

import functools
import itertools
import json
from dataclasses import replace
from pathlib import Path

import pytest

from harness.distributed.world import World
from harness.losses.draft.architecture import GruHeadSpec
from harness.losses.draft.server_commands import Export, commands, instructions
from harness.losses.draft.servers import LLAMA_CPP, SERVERS, SGLANG, VLLM, Support, warn_if_unservable
from harness.models.config import TINY, ModelConfig
from harness.models.source import ModelSource
from harness.run.build import prepare_data
from harness.run.spec import load_config
from tests.losses.draft.small import local_source, random_draft

THREE = {"target_layer_ids": (0, 1, 2)}
SUBSET = {"draft_vocab_size": 6}
WINDOW = {"sliding_window": 8, "sliding_layers": (0,)}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return functools.cache(lambda family: local_source(tmp_path_factory.mktemp("target"), family))


def shape_of(kind, source, **changes):
    return replace(random_draft(kind, source.config).architecture, **changes)


@pytest.mark.parametrize(
    ("family", "kind", "changes", "expected"),  # the first layout for SGLang, vLLM and llama.cpp
    [
        ("llama", "dspark", {}, ("sglang", "speculators", "llama.cpp")),
        ("llama", "dflash", SUBSET, (None, "speculators", "llama.cpp")),
        ("llama", "dspark_rnn", {}, ("sglang", None, None)),
        ("llama", "domino", {}, ("sglang", None, None)),
        ("llama", "dflash", WINDOW | {"causal_layers": (0,)}, ("sglang", "sglang", None)),
        ("llama", "eagle3", THREE | SUBSET, ("sglang", "speculators", "llama.cpp")),
        ("llama", "eagle3", {}, ("sglang", "sglang", None)),
        ("llama", "eagle3", THREE | WINDOW, ("sglang", "speculators", None)),
        ("llama", "eagle3.1", THREE, ("sglang", "speculators", None)),
        ("llama", "eagle3_normed", THREE, (None, "speculators", None)),
        ("qwen2", "dspark", {}, (None, "speculators", None)),
        ("qwen2", "eagle3", THREE, ("sglang", "speculators", None)),
    ],
)
def test_a_draft_that_some_server_loads_brings_no_warning(target, caplog, family, kind, changes, expected):
    shape = shape_of(kind, source := target(family), **changes)
    support = Support(shape, source)
    assert tuple(next(iter(support.layouts(server)), None) for server in SERVERS) == expected
    warn_if_unservable(shape, source)
    assert not caplog.text


@pytest.mark.parametrize(
    ("family", "kind", "changes", "fix"),
    [
        ("llama", "domino", SUBSET, "loss.draft_vocab_size=null"),
        ("llama", "domino", {"head": GruHeadSpec(10, 6, 2)}, "loss.pure_draft_prefix_len=1"),
        ("llama", "dflash2", SUBSET, "loss.draft_vocab_size=null"),
        ("llama", "dspark_gated", SUBSET, "loss.markov_head_type=vanilla"),
        ("qwen2", "dspark_gated", {}, "loss=eagle3 or another model.name"),
    ],
)
def test_a_draft_that_none_loads_is_warned_of_with_the_key(target, caplog, family, kind, changes, fix):
    warn_if_unservable(shape_of(kind, target(family), **changes), target(family))
    assert fix in caplog.text
    caplog.clear()
    tiny = ModelSource(ModelConfig(TINY, None, False))
    warn_if_unservable(shape_of(kind, tiny, **changes), tiny)
    assert not caplog.text


def test_the_warning_comes_before_training(target, caplog):
    config = load_config([f"model.name='{target('gpt2').name}'", "data.max_length=32"])
    config.loss.build(prepare_data(config, World()))
    assert caplog.text.count("does not support a gpt2 target") == 3


def exported(kind, source, layout="sglang", **changes):
    return Export(Path("/out"), layout, "bfloat16", shape_of(kind, source, **changes), source, "org/target", None)


def options(server, export):
    return dict(itertools.pairwise(commands(server, export)[-1]))


def test_each_method_has_its_flags(target):
    eagle3, dflash2, domino = (exported(kind, target("llama")) for kind in ("eagle3", "dflash2", "domino_shift"))
    chain = ("algorithm", "num-steps", "eagle-topk", "num-draft-tokens")
    assert [options(SGLANG, eagle3)[f"--speculative-{name}"] for name in chain] == ["EAGLE3", "4", "1", "5"]
    assert options(SGLANG, exported("eagle3", target("llama"), **WINDOW))["--speculative-draft-window-size"] == "7"
    assert options(SGLANG, dflash2)["--speculative-algorithm"] == "DFLASH"
    assert json.loads(options(VLLM, dflash2)["--speculative-config"])["method"] == "dflash"
    assert [options(LLAMA_CPP, dflash2)[key] for key in ("--spec-type", "--spec-draft-n-max")] == ["draft-dflash2", "3"]
    assert options(SGLANG, domino)["--speculative-domino-candidate-pool-size"] == "0"
    assert "only on CUDA, and proposes 3 of the 4" in instructions(domino)


def test_a_server_that_cannot_read_an_export_is_given_the_reason(target):
    said = instructions(exported("dflash", target("llama"), "speculators", **SUBSET))
    assert [line.split()[0] for line in said.splitlines() if line.startswith("  ")] == ["vllm"]
    assert "SGLang does not support a draft vocabulary for dflash; it needs loss.draft_vocab_size=null." in said
    assert "llama.cpp needs --layout llama.cpp." in said

"""`target=vllm` in one process, against a stand-in. test_target_layouts.py has it on several ranks."""

import json
import shlex
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from harness.config.check import check
from harness.data.collators import PaddedCollator
from harness.data.examples import Document, TextExample
from harness.distributed.world import World
from harness.errors import UserError
from harness.losses.draft.target import load_target
from harness.losses.draft.target_backends import vllm_client
from harness.losses.draft.target_backends.prefetcher import StatePrefetcher
from harness.models.part_loader import PartLoader
from harness.models.safetensors_files import StoredTensor
from harness.models.target_config import TargetConfig
from harness.run.build import prepare_data
from harness.run.config import Config
from tests.support.families import family_model, save_family
from tests.support.launch import write_lines
from tests.support.scenarios import settings_of, train
from tests.support.vllm_server import StandIn

TAPS, STATES = [0, 1], [1, 2, 3]


def batch_of(*lengths, first=0):
    rng = np.random.default_rng(first)
    documents = [Document(rng.integers(70, 130, length), np.ones(length, np.bool_)) for length in lengths]
    return PaddedCollator(999)([TextExample(first + place, (each,)) for place, each in enumerate(documents)])


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    data = write_lines(folder / "a.jsonl", [{"text": f"Text number {n}" + "!" * n} for n in range(8)])
    common = [data, f"data.cache_dir='{folder}'", "data.eval_fraction=0.25", "loss.decode_prompts=0"]
    overrides = [*common, save_family(folder / "model", "llama"), "loss.target_layer_ids=[0,1]"]
    context = prepare_data(check(Config, settings_of(*overrides)), World())
    local = load_target(context, TAPS, needs_last_state=True)
    return SimpleNamespace(common=common, overrides=overrides, context=context, local=local)


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.setattr(vllm_client, "_FIRST_WAIT_SECONDS", 0.001)
    servers = []

    def serve(states=STATES, model=None, **options):
        servers.append(StandIn(model or family_model("llama"), states, tmp_path / "states", **options))
        return servers[-1]

    yield serve
    for server in servers:
        server.close()


def connect(context, *servers, taps=TAPS, **keys):
    config = TargetConfig("vllm", url=[each.url for each in servers], **keys)
    return load_target(type(context)(**vars(context) | {"target": config}), taps, needs_last_state=True)


def assert_like(local, target, tolerance=1e-4):
    batch = batch_of(9, 5)
    real = batch.uses().bool()
    ours, theirs = (each.features(batch) for each in (target, local))
    pairs = [*zip(ours, theirs, strict=True), (target.head.logits(ours.last), local.head.logits(theirs.last))]
    for one, other in pairs:
        assert (one - other)[real].norm() <= tolerance * other[real].norm()
    assert torch.equal(target.embedding_weight, local.embedding_weight)


def test_a_run_has_the_local_losses_and_with_a_cache_asks_for_each_example_once(job, serve):
    server = serve()

    def losses(*overrides):
        server.prompts.clear()
        numbers = train(settings_of(*job.overrides, "train.epochs=2", "loader.prefetch=0", *overrides)).numbers
        return [each[key] for each in numbers for key in ("train/loss", "eval/loss") if key in each]

    local, remote = pytest.approx(losses(), rel=1e-5), ["target=vllm", f"target.url={server.url}/v1"]
    for cache, requests in (("false", 16), ("true", 8), ("true", 0)):
        assert losses(*remote, f"loss.feature_cache={cache}") == local
        assert len(server.prompts) == 1 + requests  # with the probe
    assert list(server.folder.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gpt2", {}),  # a norm with a bias
        ("gemma2", {}),  # a gain of 1 + w, scaled embeddings, a cap
        ("gemma3", {}),  # a nested config
        ("cohere", {"logit_scale": 0.25}),
        ("granite", {"logits_scaling": 4.0}),
        ("phi", {}),  # a bias of the logits
        ("mixtral", {}),  # experts that are fused on loading
        ("deepseek_v3", {}),  # a stored buffer
        ("qwen3_next", {}),  # recurrent layers
    ],
)
def test_families_get_the_local_states_and_logits(job, serve, tmp_path, family, changes):
    name, model = save_family(tmp_path / "model", family, **changes), family_model(family, **changes)
    with torch.no_grad():
        for weight in model.parameters():  # gains of 1 and biases of 0 would hide a mistake
            weight.add_(0.2 * torch.randn_like(weight) * (weight.ndim == 1))
    model.save_pretrained(tmp_path / "model")
    context = prepare_data(check(Config, settings_of(*job.common, name, "collator=padded")), World())
    server = serve([1, 2, context.source.config.num_hidden_layers], model)
    assert_like(load_target(context, TAPS, needs_last_state=True), connect(context, server))


@pytest.mark.slow
def test_a_quantised_checkpoint_is_checked_against_its_dequantised_layers(job, serve, tmp_path):
    name, file = save_family(folder := tmp_path / "model", "gpt_oss"), folder / "model.safetensors"
    weights, config = load_file(file), json.loads((folder / "config.json").read_text())
    for key in [key for key in weights if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(key).shape
        weights[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{key}_scales"] = torch.full((experts, outputs, inputs // 32), 127 - 5, dtype=torch.uint8)
    save_file(weights, file, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    context = prepare_data(check(Config, settings_of(*job.common, name, "collator=padded")), World())
    connect(context, serve([1, 2, 4], context.source.causal_lm(torch.float32).float()))


def test_one_layer_at_most_is_in_memory_and_none_stays(job, serve, monkeypatch):
    def load(self, modules):
        real(self, modules)
        resident.append(sum(not layer.mlp.up_proj.weight.is_meta for layer in self._model.model.layers))

    resident, real = [], PartLoader.load
    monkeypatch.setattr(PartLoader, "load", load)
    target = connect(job.context, serve())
    assert resident == [0, 1, 1, 1, 0]
    kept = [name for name, weight in target.model.model.named_parameters() if not weight.is_meta]
    assert kept == ["model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"]


@pytest.mark.parametrize("kind", ["vllm", "sharded"])
def test_an_export_needs_no_server_and_reads_no_layer(job, monkeypatch, kind):
    read, real = [], StoredTensor.read
    monkeypatch.setattr(StoredTensor, "read", lambda self: read.append(self.name) or real(self))
    config = check(Config, settings_of(*job.overrides, f"target={kind}"))
    loss = config.loss.build(prepare_data(config, World(), trains=False))
    assert sorted(read) == ["lm_head.weight", "model.embed_tokens.weight"]
    assert torch.equal(loss.target.output_weight, job.local.output_weight)


def test_a_server_may_give_further_states_and_half_precision(job, serve):
    server = serve([0, 1, 2, 3], family_model("llama").bfloat16(), dtype=torch.bfloat16)
    assert_like(job.local, connect(job.context, server), tolerance=0.05)


@pytest.mark.parametrize("states", [[0, 1, 3], [1, 2]])
def test_other_layers_on_any_server_are_named_with_the_right_command(job, serve, states):
    wrong = serve(states)
    with pytest.raises(UserError, match=rf"{wrong.url} returns the states \{states}, but this run needs") as error:
        connect(job.context, serve(), wrong)
    words = shlex.split(str(error.value).splitlines()[-1])
    speculative = json.loads(words[words.index("--speculative-config") + 1])
    assert words[:3] == ["vllm", "serve", job.context.source.name]
    assert speculative["draft_model_config"]["hf_config"] == {"eagle_aux_hidden_state_layer_ids": STATES}


def test_another_model_is_refused_unless_the_tolerance_allows_it(job, serve):
    server = serve()
    server.model.model.layers[2].mlp.down_proj.weight.data *= 1.02
    with pytest.raises(UserError, match=r"does not serve model\.name=.* target\.tolerance allows 0\.001"):
        connect(job.context, server)
    connect(job.context, server, tolerance=0.05)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("plain", "names no file of hidden states"),
        ("foreign", "names no file of hidden states"),
        ("unshared", "cannot both read and write"),
        (401, r"status 401: .*Bearer KEY.* Check \$OPENAI_API_KEY"),
        (503, r"within target\.retries=5\. .*status 503"),
    ],
)
def test_a_server_that_is_set_up_wrongly_is_refused_before_any_weight_is_read(job, serve, monkeypatch, fault, message):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-for-this-test")
    monkeypatch.delattr(StoredTensor, "read")
    server = serve()
    server.fault, other = fault, server.folder / "weights.safetensors"
    other.touch()
    with pytest.raises(UserError, match=message):
        connect(job.context, server)
    assert other.exists()


def test_no_url_and_too_short_a_server_are_refused(job, serve):
    with pytest.raises(UserError, match=r"(?s)needs target\.url=.*vllm serve"):
        connect(job.context)
    server = serve()
    server.max_length = job.context.splits.longest
    with pytest.raises(UserError, match="room for one more"):
        connect(job.context, server)


def test_late_files_are_waited_for_and_bad_replies_asked_for_again(job, serve):
    server = serve()
    target = connect(job.context, server, concurrency=1, retries=1)
    bad = ["nan", "short", "narrow", "fewer", "tokens", "echo", "empty", "garbage", "unwritten", 500, 0]
    for fault in ["late lock", "late file", *bad]:
        server.faults, server.prompts = [fault], []
        assert_like(job.local, target)
        assert len(server.prompts) == 2 + 2 * (fault in bad), fault  # the probe, and the document again
    server.finish_writing()
    target._backend._client.close()
    assert list(server.folder.iterdir()) == []


@pytest.mark.parametrize("fault", ["stuck", "silent"])
def test_a_stuck_server_times_out_and_what_it_writes_later_is_deleted(job, serve, fault):
    server = serve()
    target = connect(job.context, server, retries=0)
    client = target._backend._client
    client._config, client._http.timeout, server.fault = TargetConfig("vllm", timeout=0.2, retries=0), 0.2, fault
    with pytest.raises(UserError, match=r"within target\.timeout=0\.2"):
        target.features(batch_of(4))
    until(lambda: server._writers[1:])
    server.finish_writing()
    assert len(list(server.folder.glob("*.safetensors"))) == 1
    client.close()
    assert list(server.folder.iterdir()) == []


def test_servers_share_the_work_and_one_that_dies_is_avoided(job, serve):
    one, other = serve(), serve([0, 1, 2, 3])
    target = connect(job.context, one, other, concurrency=1)
    assert_like(job.local, target)
    assert (len(one.prompts), len(other.prompts)) == (2, 2)
    one.fault = 0
    for _ in range(3):
        assert_like(job.local, target)
    assert (len(one.prompts), len(other.prompts)) == (3, 8)
    other.close()
    with pytest.raises(UserError, match=rf"(?s)No server .*{other.url}.*vllm serve"):
        target.features(batch_of(4))


def test_a_server_that_comes_back_with_other_layers_is_refused(job, serve):
    server = serve()
    target = connect(job.context, server)
    server.faults, server.states = [0], [0, 2, 3]
    with pytest.raises(UserError, match=r"returns the states \[0, 2, 3\]"):
        target.features(batch_of(4))


def test_the_loader_has_states_fetched_before_their_step(job, serve):
    server = serve()
    config = check(
        Config, settings_of(*job.overrides, "target=vllm", f"target.url={server.url}", "loader.batch_size=2")
    )
    config.loss.build(context := prepare_data(config, World()))
    steps = context.training.loader.iterate(context.training.plan.steps(3))
    next(steps)
    until(lambda: len(server.prompts) == 1 + 3 * 2)


def test_prefetching_keeps_to_its_budget_and_concurrency():
    def fetch(ids):
        asked.append(ids)
        assert go.wait(20)
        return torch.tensor(ids)[:, None].float()

    def settled():
        until(lambda: not prefetcher._running)
        return len(asked)

    asked, go, batches = [], threading.Event(), [batch_of(5, 5, first=2 * n) for n in range(6)]
    prefetcher = StatePrefetcher(fetch, torch.zeros(1), torch.device("cpu"), concurrency=3, budget=2 * 10 * 4)
    for batch in batches[:5] * 2:
        prefetcher.expect(batch, training=True)
    assert prefetcher._running == 3
    go.set()
    assert settled() == 4
    prefetcher.expect(batches[5], training=False)
    assert settled() == 6
    assert torch.equal(prefetcher.take(batches[0]).flatten(), batches[0].input_ids.flatten().float())
    assert settled() == 8
    prefetcher.take(batches[4])  # out of order, and beyond the budget
    assert settled() == 10
    prefetcher.forget(batches[1])
    assert settled() == 12


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("loss=sft target=sharded", "not for loss=sft"),
        ("target=vllm", "a model that a server can load"),
        ("+target.retries=1", "target.retries has no effect with target=local"),
        ("target=vllm target.url='http://me:hunter2@127.0.0.1:1'", "must look like http://HOST:PORT"),
        ("target=vllm target.url=[127.0.0.1]", "must look like http://HOST:PORT"),
    ],
)
def test_bad_settings_are_refused(overrides, message):
    with pytest.raises(UserError, match=message) as error:
        check(Config, settings_of(*overrides.split()))
    assert "hunter2" not in str(error.value)

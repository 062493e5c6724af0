"""Every kind of target gives the numbers of a local one in one process, on three ranks of which one is often empty."""

import json
import sys
from pathlib import Path

import pytest
import torch

from harness.cli.main import main
from harness.config.check import check
from harness.distributed.rendezvous import join_world
from harness.run.build import build_trainer, prepare_data
from harness.run.config import Config
from tests.engine.test_never_whole import MLP, MlpMatrices
from tests.support.families import family_model, save_family
from tests.support.launch import TRAIN, read_lines, run_json, run_ranks, write_lines
from tests.support.scenarios import settings_of, train_all
from tests.support.vllm_server import StandIn

pytestmark = pytest.mark.slow

DEPTH = 8
SIZES = {"intermediate_size": MLP, "num_hidden_layers": DEPTH}
METHODS = {  # DFlash needs no last state, so its target stops after the last tap
    "dspark": ["loss=dspark", "loss.markov_rank=8"],
    "dflash": ["loss=dflash"],
    "eagle3": ["loss=eagle3", "loss.draft_vocab_size=null", "loss.copy_init=true"],
}
CASES = [
    "dspark target=sharded",
    "dflash target=sharded loader.micro_batch_size=1",
    "eagle3 target=sharded parallel=fsdp",
    "dspark target=sharded loss.feature_cache=true collator=single",
    "dflash target=sharded parallel=fsdp loss.feature_cache=true",
    "dspark target=vllm parallel=fsdp collator=padded",
    "dflash target=vllm loss.feature_cache=true",
    "eagle3 target=vllm loader.micro_batch_size=1",
]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Steps of 4 and 2 examples. Four answers, of which the model's limit of positions cuts some short."""
    folder = tmp_path_factory.mktemp("targets")
    records = [{"prompt": f"{n}" + "?" * 2 * n, "completion": f"It is {7 * n}."} for n in range(10)]
    model = save_family(folder / "model", "llama", **SIZES, max_position_embeddings=52)
    overrides = [write_lines(folder / "a.jsonl", records), f"data.cache_dir='{folder}'", "data.eval_fraction=0.4"]
    overrides += [model, "data.max_length=52", "loader.batch_size=4", "train.steps=4", "loss.target_layer_ids=[0,2,3]"]
    servers = [StandIn(family_model("llama", **SIZES), [1, 3, 4, DEPTH], folder / "states") for _ in range(2)]
    urls = f"target.url=[{','.join(repr(each.url) for each in servers)}]"

    def job(case):
        method, *others = case.split()
        return [*METHODS[method], *overrides, "loss.decode_tokens=16", *others, *[urls] * ("target=vllm" in others)]

    job.folder, job.servers = folder, servers
    yield job
    for server in servers:
        server.close()


@pytest.fixture(scope="module")
def alone(job):
    return train_all({method: settings_of(*job(method)) for method in METHODS}, 1, job.folder)


@pytest.fixture(scope="module")
def together(job):
    return train_all({case: settings_of(*job(case)) for case in CASES}, 3, job.folder)


def assert_same(found, expected):
    assert len(found.gradients) == 4
    for ours, theirs in zip(found.gradients, expected.gradients, strict=True):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm()
    assert (found.gradients[0] - expected.gradients[0]).norm() <= 1e-5 * expected.gradients[0].norm()
    assert expected.numbers[-1]["eval/decode_rounds"] > 4
    for ours, theirs in zip(found.numbers, expected.numbers, strict=True):
        for key in {"train/loss", "eval/loss", "eval/decode_rounds", "eval/accepted_length"} & theirs.keys():
            assert ours[key] == pytest.approx(theirs[key], rel=1e-5), key


@pytest.mark.parametrize("case", CASES)
def test_losses_gradients_and_decoding_are_those_of_a_local_target(job, alone, together, case):
    assert_same(together[case], alone[case.split()[0]])
    assert list((job.folder / "states").iterdir()) == []


def test_groups_of_ranks_share_a_copy(job, alone, tmp_path):
    cases = ["dflash target=sharded parallel=hsdp parallel.shard_size=2", "eagle3 target=sharded target.shard_size=2"]
    for case, found in train_all({case: settings_of(*job(case)) for case in cases}, 4, tmp_path).items():
        assert_same(found, alone[case.split()[0]])


def test_a_sharded_hybrid_of_experts_trains_and_decodes_in_bfloat16(job, tmp_path):
    """Some caches fail for it in mid-pass, while the decoding finds one that works."""
    changes = [save_family(tmp_path / "model", "qwen3_next"), "loss.target_layer_ids=[1]", "train.precision=bf16"]
    common = [*job("dspark collator=single train.steps=1 loss.decode_tokens=4"), *changes]
    found = train_all({kind: settings_of(*common, f"target={kind}") for kind in ("local", "sharded")}, 2, tmp_path)
    assert torch.equal(found["sharded"].gradients[0], found["local"].gradients[0])
    assert found["sharded"].tables == found["local"].tables


@pytest.mark.parametrize("case", ["dflash target=sharded target.shard_size=2", "eagle3 target=vllm"])
def test_verify_passes(job, case, capsys):
    with pytest.raises(SystemExit) as ended:
        main(["verify", "--steps", "1", "model=tiny", *job(case), "loss.decode_prompts=0"])
    assert ended.value.code == 0, capsys.readouterr()


def test_no_rank_holds_more_than_a_few_layers_whole(job, tmp_path):
    (tmp_path / "settings.json").write_text(json.dumps(settings_of(*job("dspark target=sharded train.steps=1"))))
    run_ranks(2, __file__, tmp_path)
    peaks = json.loads((tmp_path / "peaks.json").read_text())
    # Afterwards only the draft's layer and its gradient are whole.
    assert all(0 < peak - afterwards <= 2 and peak <= DEPTH / 2 for peak, afterwards in peaks), peaks


def _measure_layers(folder):
    config = check(Config, json.loads((folder / "settings.json").read_text()))
    with join_world("cpu", 120) as world, MlpMatrices({torch.Size((MLP, 32)), torch.Size((32, MLP))}) as matrices:
        trainer = build_trainer(config, prepare_data(config, world))
        trainer.evaluate(0)
        peaks = world.gather_all([size / (3 * MLP * 32 * 4) for size in (matrices.peak, matrices.now())])
        assert trainer.loss.target.model.layers[0]._get_fsdp_state()._comm_ctx.post_forward_order == []
        if world.is_main:
            (folder / "peaks.json").write_text(json.dumps(peaks))


def test_a_dying_server_ends_all_ranks_and_the_run_resumes_with_another_target(job, alone, tmp_path):
    server, run = StandIn(family_model("llama", **SIZES), [1, 3, 4, DEPTH], tmp_path / "states"), tmp_path / "run"
    server.faults, server.fault = [None] * (2 + 4 + 4), 0  # the probes, the first evaluation and the first step
    remote = ["target=vllm", f"target.url={server.url}", "target.retries=0", "loader.prefetch=0"]
    options = ["model=tiny", "train.device=cpu", "wandb.mode=disabled", "checkpoint.every=1", "loss.decode_prompts=0"]
    failed = run_ranks(2, TRAIN, *options, *job("dspark"), *remote, f"hydra.run.dir='{run}'", check=False)
    server.close()
    output = failed.stdout + failed.stderr
    assert (run_json(run)["status"], output.count("Error: No server of target.url")) == ("failed", 1), output
    assert "Traceback" not in output
    run_ranks(2, TRAIN, f"resume='{run}'", "target=sharded")
    losses = [row["train/loss"] for row in read_lines(run / "metrics.jsonl") if "train/loss" in row]
    assert losses == pytest.approx([each["train/loss"] for each in alone["dspark"].numbers[1:]], rel=1e-5)


if __name__ == "__main__":
    _measure_layers(Path(sys.argv[1]))

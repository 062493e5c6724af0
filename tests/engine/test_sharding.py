"""FSDP from a model's files, shard by shard; and the refusal of what cannot fit."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from harness.distributed.tensors import WeightShard
from harness.distributed.world import World
from harness.errors import UserError
from harness.models import saving
from harness.models.meta_init import build_sharded, meta_causal_lm
from harness.models.source import ModelSource
from harness.models.weight_files import WeightFiles
from harness.run import footprint
from harness.run.build import prepare_data
from harness.run.spec import load_config
from tests.support.families import save_family
from tests.support.launch import TRAIN, read_lines, run_ranks


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral", "gpt2"])
def test_rows_from_the_files_rebuild_the_model(family, tmp_path):
    source = ModelSource(load_config([save_family(tmp_path, family)]).model)
    hollow, whole = meta_causal_lm(source), source.causal_lm(torch.float32)
    files = WeightFiles(source, hollow)
    assert all(parameter.is_meta for parameter in hollow.parameters())
    assert dict(hollow.named_parameters()).keys() == dict(whole.named_parameters()).keys()
    for name, parameter in whole.named_parameters():
        assert torch.equal(torch.cat([files.rows(name, slice(0, 3)), files.rows(name, slice(3, None))]), parameter)
    torch.testing.assert_close(dict(hollow.named_buffers()), dict(whole.named_buffers()))


@pytest.mark.parametrize("case", ["tiny", "experts", "tied experts with new tokens"])
def test_shards_that_are_built_apart_make_up_the_model(case, tmp_path):
    tokens = ["model.added_tokens=[t1,t2,t3,t4,t5,t6]"] * ("new" in case)
    model = "model=tiny" if case == "tiny" else save_family(tmp_path, "mixtral", tie_word_embeddings="tied" in case)
    source = ModelSource(load_config(["loss=sft", model, *tokens]).model)
    whole = source.causal_lm(torch.float32)
    built = [
        build_sharded(lambda: source.causal_lm(torch.float32), WeightShard(n, 3), source.vocab_sizes) for n in range(3)
    ]
    assert all(parameter.is_meta for parameter in built[0][0].parameters())
    joined = {name: torch.cat([rows[name] for _, rows in built]) for name, _ in built[0][0].named_parameters()}
    torch.testing.assert_close(joined, dict(whole.named_parameters()), rtol=0, atol=0)
    torch.testing.assert_close(dict(built[0][0].named_buffers()), dict(whole.named_buffers()))


def test_a_model_too_large_for_one_file_is_converted_back_in_parts(tmp_path, monkeypatch):
    source = ModelSource(load_config([save_family(tmp_path, "mixtral")]).model)
    model = source.causal_lm(torch.float32)
    monkeypatch.setattr(saving, "_MAX_SINGLE_FILE_BYTES", 0)
    monkeypatch.setattr(saving, "_MAX_PART_BYTES", 10**5)
    saving.save_by_layer(source, model, model.state_dict(), tmp_path / "export", torch.float32)
    files = set(json.loads((tmp_path / "export" / saving.INDEX).read_text())["weight_map"].values())
    assert len(files) > 3
    saved = {name: weight for file in files for name, weight in load_file(tmp_path / "export" / file).items()}
    torch.testing.assert_close(saved, load_file(tmp_path / "model.safetensors"), rtol=0, atol=0)


@pytest.mark.slow
def test_a_model_that_is_never_whole_trains_and_exports_as_under_ddp(tmp_path):
    model = save_family(tmp_path / "model", "llama", tie_word_embeddings=True)
    (tmp_path / "model/generation_config.json").write_text('{"temperature": 0.6}')  # which transformers calls invalid
    small = ["train.steps=3", "loader.batch_size=4", "data.eval_max_examples=4", "wandb.mode=disabled", "optim.lr=1e-3"]
    jobs = ["loss=sft,dpo", "parallel=fsdp,ddp", model, "data.max_length=128", "hydra.sweep.dir=."]
    run_ranks(3, TRAIN, "-m", *jobs, *small, "data.cache_dir=cache-${parallel.kind}", cwd=tmp_path)
    for sharded, replicated in ((tmp_path / "0", tmp_path / "1"), (tmp_path / "2", tmp_path / "3")):
        for ours, theirs in zip(*(read_lines(job / "metrics.jsonl") for job in (sharded, replicated)), strict=True):
            for name in ours.keys() & {"train/loss", "train/grad_norm", "eval/loss"}:
                assert ours[name] == pytest.approx(theirs[name], rel=1e-4)
        ours, theirs = (AutoModelForCausalLM.from_pretrained(job / "export") for job in (sharded, replicated))
        assert (ours.config.architectures, ours.generation_config) == (
            theirs.config.architectures,
            theirs.generation_config,
        )
        flat = [torch.nn.utils.parameters_to_vector(each.parameters()) for each in (ours, theirs)]
        assert (flat[0] - flat[1]).norm() < 1e-4 * flat[1].norm()


def test_what_cannot_fit_is_refused_from_its_config_alone(tmp_path):
    folder, model = tmp_path, save_family(tmp_path, "llama")
    (folder / "model.safetensors").unlink()
    huge = {"hidden_size": 8192, "intermediate_size": 32768, "num_hidden_layers": 800}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | huge))
    with pytest.raises(UserError, match=r"need 1\d,\d{3}\.\d GB on each rank.* parallel=fsdp on more machines"):
        prepare_data(load_config(["loss=sft", model]), World())


def test_the_cure_names_the_ranks_that_fsdp_needs(monkeypatch):
    config = load_config(["loss=sft", "model=tiny"])
    source = ModelSource(config.model)
    trained = sum(parameter.numel() for parameter in source.causal_lm(torch.float32).parameters())
    monkeypatch.setattr(footprint, "memory_per_rank", lambda _: 16 * trained // 5 + 1)
    with pytest.raises(UserError, match="parallel=fsdp on 5 ranks or more"):
        footprint.check_memory(config, source, World(device=torch.device("meta")), torch.bfloat16)

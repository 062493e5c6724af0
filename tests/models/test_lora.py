"""LoRA as a user meets it: runs, checkpoints, exports and warm starts, each checked with peft itself."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemReader
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from harness.cli.main import main
from harness.distributed.world import World
from harness.errors import UserError
from harness.run.build import build_trainer, prepare_data
from harness.run.footprint import disk_need
from harness.run.spec import load_config
from tests.support.families import family_model, save_family
from tests.support.launch import ROOT, TRAIN, read_lines, run_ranks, write_lines

IDS = torch.arange(5, 25)[None]
PAIRS = [{"prompt": f"{number} + 1?", "chosen": f"{number + 1}.", "rejected": "No idea."} for number in range(12)]


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = [write_lines(tmp_path / "pairs.jsonl", PAIRS), "data.eval_fraction=0.25", "data.cache_dir=cache"]
    return [save_family(tmp_path / "base", "llama"), *data, "adapter=lora", "wandb.mode=disabled"]


def trainer_of(*overrides):
    config = load_config(overrides)
    config.check_paths()
    return build_trainer(config, prepare_data(config, World()))


def base():
    return AutoModelForCausalLM.from_pretrained("base")


def save_adapter(folder, model=None, **options):
    config = LoraConfig(**{"r": 3, "target_modules": ["q_proj", "up_proj"], "init_lora_weights": False, **options})
    get_peft_model(model or base(), config).save_pretrained(folder)
    return f"adapter.warm_start={folder}"


@pytest.mark.slow
def test_a_sharded_run_resumes_exactly_and_exports_for_peft_or_merged(job, capsys):
    job += ["loss=sft", "parallel=fsdp", "train.steps=4", "optim.lr=1e-2"]
    run_ranks(2, TRAIN, "-m", *job, "train.stop_after=null,2", "hydra.sweep.dir=.")
    (checkpoint,) = Path("1/checkpoints").glob("step*")
    assert all(".lora_" in key for key in FileSystemReader(checkpoint).read_metadata().state_dict_metadata)
    assert "harness export 1 --merge" in run_ranks(2, TRAIN, "resume=1").stdout
    weights = [load_file(f"{run}/export/adapter_model.safetensors") for run in "01"]
    assert_close(*weights, rtol=0, atol=0)
    losses = [row["eval/loss"] for row in read_lines(Path("0/metrics.jsonl")) if "eval/loss" in row]
    assert losses[-1] < losses[0]

    adapted = PeftModel.from_pretrained(base(), "0/export")(IDS).logits
    assert (adapted - base()(IDS).logits).abs().max() > 0.1
    assert_close(trainer_of(*job, "adapter.warm_start=0").loss.model.model(IDS).logits, adapted)
    main(["export", "0", "--merge"])
    assert_close(AutoModelForCausalLM.from_pretrained("0/export-merged")(IDS).logits, adapted, atol=1e-4, rtol=1e-4)
    main(["export", str(checkpoint), "--merge", "--dtype", "bfloat16"])
    assert AutoModelForCausalLM.from_pretrained("1/export-merged-bfloat16-step2").dtype == torch.bfloat16
    with pytest.raises(UserError, match=r"is an adapter, not a model.*--merge"):
        trainer_of(*job, "model.name=0/export")


@pytest.mark.parametrize("options", [{}, {"use_rslora": True, "lora_dropout": 0.5}, {"use_dora": True}], ids=str)
def test_a_warm_start_gives_pefts_logits(job, options):
    model = trainer_of("loss=sft", *job, save_adapter("theirs", **options)).loss.train().model
    assert_close(model.model(IDS).logits, PeftModel.from_pretrained(base(), "theirs")(IDS).logits)


def test_dpos_reference_is_the_base_without_the_adapter(job):
    plain = trainer_of("loss=dpo", *job, "adapter=none", "data.cache_dir=other")
    adapted = trainer_of("loss=dpo", *job, save_adapter("theirs"))
    assert_close(*(each.loss.reference.held_out.sums for each in (adapted, plain)))
    assert abs(adapted.evaluate(0).numbers["reward_chosen"]) > 0.01 > abs(plain.evaluate(0).numbers["reward_chosen"])
    assert all(weight.requires_grad == (".lora_" in name) for name, weight in adapted.loss.named_parameters())


@pytest.mark.slow
def test_a_reference_or_a_warm_start_may_move_but_not_change(job, tmp_path):
    save_family(tmp_path / "reference", "qwen2")
    job += ["loss=dpo", "loss.reference=reference", save_adapter("theirs"), "loss.samples=0", "train.steps=3"]
    run_ranks(1, TRAIN, *job, "train.stop_after=1", "hydra.run.dir=run")
    save_family(tmp_path / "other", "llama")
    for change in ("loss.reference=other", "loss.reference=null", save_adapter("scaled", lora_alpha=1)):
        done = run_ranks(2, TRAIN, "resume=run", change, check=False)
        assert done.stderr.count(f"{change.partition('=')[0]} is not what the run") == 1, done.stderr
    for folder in ("reference", "theirs"):
        Path(folder).rename(f"{folder}-moved")
    run_ranks(1, TRAIN, "resume=run", "loss.reference=reference-moved", "adapter.warm_start=theirs-moved")
    assert Path("run/export/adapter_config.json").is_file()


def test_init_from_refuses_another_scale_or_fewer_layers(job):
    job += ["loss=sft", "loss.samples=0"]
    run_ranks(1, TRAIN, *job, "train.steps=1", "checkpoint.keep_finished=false", "hydra.run.dir=run")
    for change, message in (("alpha=4", "trained with adapter.alpha=32"), ("target_modules=[q_proj]", "loss has no")):
        with pytest.raises(UserError, match=message):
            trainer_of(*job, "init_from=run", f"adapter.{change}")


def test_a_second_model_must_fit_the_examples(job, tmp_path):
    save_family(tmp_path / "short", "gpt2", n_positions=8)
    save_family(tmp_path / "sparse", "deepseek_v32", index_topk=4)
    for name, message in (
        ("short", "loss.reference=short has 8 positions"),
        ("sparse", "needs collator=single"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "with the same tokeniser"),
    ):
        with pytest.raises(UserError, match=message):
            trainer_of("loss=dpo", *job, f"loss.reference={name}")


def test_in_bf16_the_base_is_bfloat16_and_the_adapter_float32(job):
    loss = trainer_of("loss=sft", *job, "train.precision=bf16").loss
    assert {(weight.requires_grad, weight.dtype) for weight in loss.parameters()} == {
        (False, torch.bfloat16),
        (True, torch.float32),
    }


def test_a_loss_that_was_written_without_adapters_gets_one(job, tmp_path):
    shutil.unpack_archive(ROOT / "tests/releases/9190802.tar.xz", tmp_path / "release", filter="data")
    (conf,) = (tmp_path / "release").rglob("own-code/conf")
    run_ranks(1, TRAIN, "--config-dir", conf, "loss=focal", *job, "train.steps=2", "hydra.run.dir=run")
    assert (PeftModel.from_pretrained(base(), "run/export")(IDS).logits - base()(IDS).logits).abs().max() > 1e-3


def test_an_adapter_for_a_nested_model_leaves_its_image_encoder_alone(job, tmp_path):
    loss = trainer_of("loss=sft", *job, save_family(tmp_path / "nested", "gemma3")).loss
    loss.export(loss.state_dict(), tmp_path)
    whole = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("nested"), tmp_path)
    assert all("language_model" in name for name, _ in whole.named_parameters() if ".lora_" in name)
    assert "q_proj" in json.loads((tmp_path / "adapter_config.json").read_text())["target_modules"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("adapter.dropout=0.1", "would depend on the layout"),
        ("adapter.target_modules=[q_proj,k_prog]", r"names k_prog, which .* does not have.*self_attn\.k_proj"),
        ("adapter.target_modules=[lm_head]", "only LoRA in decoder layers"),
        ("adapter.warm_start=./base", "has no adapter_config.json"),
        ("model.added_tokens=[abc]", "its embeddings are frozen"),
        ("loss=dspark", "not for loss=dspark"),
        (lambda: save_adapter("theirs", modules_to_save=["norm"]), "only LoRA in decoder layers"),
        (lambda: save_adapter("theirs", init_lora_weights="pissa"), "not plain LoRA"),
        (lambda: save_adapter("theirs", family_model("llama", hidden_size=16)), "has other shapes"),
        (lambda: save_adapter("theirs", family_model("llama", num_hidden_layers=2)), "do not both have"),
    ],
)
def test_a_mistake_is_named(job, override, message):
    override = override if isinstance(override, str) else override()
    with pytest.raises(UserError, match=message):
        trainer_of(*["loss=sft"] * ("loss=" not in override), *job, override)


def test_a_sweeps_disk_counts_the_adapter(job):
    overrides = [*job, "loss=sft", "checkpoint.keep_finished=false", "checkpoint.every=0", "checkpoint.minutes=null"]
    trained = sum(each.numel() for each in trainer_of(*overrides).loss.trainable())
    needed, unknown = disk_need([load_config(overrides)], at_once=1)
    assert not unknown
    assert 16 * trained <= needed < 32 * trained  # the export, and one checkpoint with AdamW's state

"""An export behaves in its loader as the model did in training: its dtype, its other parts, an older transformers."""

import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.cli.main import main
from harness.distributed.world import World
from harness.errors import UserError
from harness.models.convert import change_dtype
from harness.models.tiny import tiny_tokenizer
from harness.run.build import prepare_data
from harness.run.spec import load_config
from tests.support.families import family_model, save_family
from tests.support.launch import TRAIN, environment, run, run_ranks
from tests.support.peers import installed_peers

IDS = torch.arange(5, 45)[None]


def exported(folder, *overrides):
    config = load_config(["loss=sft", *overrides])
    loss = config.loss.build(prepare_data(config, World()))
    folder.mkdir()
    loss.export(loss.state_dict(), folder)
    return folder


def save(model, folder):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return f"model.name='{folder}'"


def edit_weights(folder, edit):
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    save_file(edit(weights), folder / "model.safetensors", metadata={"format": "pt"})


def test_an_untrained_export_is_its_source_with_every_part_and_dtype(tmp_path):
    name = save(family_model("qwen3_5").bfloat16(), source := tmp_path / "source")
    kept = "model.language_model.layers.0.linear_attn.A_log"
    edit_weights(source, lambda weights: weights | {kept: torch.rand(4), "mtp.fc.weight": torch.rand(3, 3).bfloat16()})
    (source / "preprocessor_config.json").write_text("{}")
    export = exported(tmp_path / "export", name)
    assert_close(*(load_file(each / "model.safetensors") for each in (export, source)), rtol=0, atol=0)
    config = json.loads((export / "config.json").read_text())
    assert {part[key] for part in (config, config["text_config"]) for key in ("dtype", "torch_dtype")} == {"bfloat16"}
    assert config["architectures"] == ["Qwen3_5ForConditionalGeneration"]
    assert (export / "preprocessor_config.json").is_file()


@pytest.mark.slow
def test_another_dtype_can_be_asked_for_before_or_after(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    name = save(family_model("llama").bfloat16(), tmp_path / "source")
    assert (
        AutoModelForCausalLM.from_pretrained(exported(Path("a"), name, "loss.export_dtype=float32")).dtype
        == torch.float32
    )
    small = ["train.steps=1", "data.eval_max_examples=1", "wandb.mode=disabled", "hydra.run.dir=run"]
    run_ranks(1, TRAIN, "loss=sft", name, *small)
    main(["export", "run", "--dtype", "float32"])
    assert "rounded already" in capsys.readouterr().out
    own, wide = (AutoModelForCausalLM.from_pretrained(f"run/{each}") for each in ("export", "export-float32"))
    assert (own.dtype, wide.dtype) == (torch.bfloat16, torch.float32)
    assert_close(own.float().state_dict(), wide.state_dict(), rtol=0, atol=0)


def test_what_cannot_be_saved_is_refused_before_training(tmp_path):
    name = save_family(tmp_path, "llama")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"output_attentions": True}))
    with pytest.raises(UserError, match="would not save it"):
        exported(tmp_path / "export", name)


def test_new_tokens_that_could_not_be_exported_are_refused_before_training(tmp_path):
    with pytest.raises(UserError, match=r"embed_tokens_per_layer\.weight also has a row for each token"):
        exported(tmp_path / "export", save_family(tmp_path, "gemma4"), "model.added_tokens=[t1,t2,t3,t4,t5,t6]")


def test_a_routers_bias_stays_float32_in_another_dtype(tmp_path):
    save_family(tmp_path / "wide", "deepseek_v3")
    change_dtype(tmp_path / "wide", tmp_path / "narrow", torch.bfloat16)
    weights = load_file(tmp_path / "narrow/model.safetensors")
    assert weights["model.layers.1.mlp.gate.e_score_correction_bias"].dtype == torch.float32
    assert weights["model.layers.1.mlp.experts.0.gate_proj.weight"].dtype == torch.bfloat16


def test_gpt_oss_is_read_from_mxfp4_and_exported_without_it(tmp_path):
    model, source = family_model("gpt_oss").bfloat16(), tmp_path / "source"
    name = save(model, source)

    def quantised(weights):
        for key in [key for key in weights if key.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = weights.pop(key).shape
            weights[f"{key}_blocks"] = torch.full((experts, outputs, inputs // 32, 16), 0x22, dtype=torch.uint8)  # 1, 1
            weights[f"{key}_scales"] = torch.full((experts, outputs, inputs // 32), 127 - 4, dtype=torch.uint8)
        return weights

    edit_weights(source, quantised)
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    export = exported(tmp_path / "export", name)
    assert "quantization_config" not in json.loads((export / "config.json").read_text())
    assert (AutoModelForCausalLM.from_pretrained(export).model.layers[0].mlp.experts.down_proj == 2**-4).all()

    (source / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "gptq"}}))
    with pytest.raises(UserError, match="is quantised with gptq"):
        exported(tmp_path / "other", name)


READ_WITH_OLDER = """
import sys, torch, transformers
assert transformers.__version__.startswith("4.57")
for folder in sys.argv[1:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "Hi 12"}])
    torch.save((model(torch.arange(5, 45)[None]).logits.detach(), chat), f"{folder}/older.pt")
"""
YARN = {"rope_type": "yarn", "rope_theta": 5e5, "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 16}
LOCAL = {"sliding_attention": {"rope_type": "default", "rope_theta": 300.0}}


@pytest.mark.slow
def test_transformers_4_57_reads_the_same_model_and_tokeniser(tmp_path):
    sources = {
        "llama": {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}},
        "qwen2": {"rope_parameters": YARN},
        "mixtral": {},
        "gpt_oss": {},
        "mamba2": {},  # whose config holds an infinity
        "phi": {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.25}},
        "gemma3": {
            "rope_parameters": LOCAL | {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3}}
        },
    }
    names = {family: save_family(tmp_path / family, family, **changes) for family, changes in sources.items()}
    # As on the hub: in the older form, which transformers 5 converts as it reads.
    names["llama3"], path = save_family(tmp_path / "llama3", "llama"), tmp_path / "llama3/config.json"
    config = {key: value for key, value in json.loads(path.read_text()).items() if key != "rope_parameters"}
    path.write_text(json.dumps(config | {"rope_scaling": LLAMA3, "rope_theta": 300.0}))
    folders = [exported(tmp_path / f"{family}-export", name) for family, name in names.items()]
    folders += [exported(tmp_path / "smollm2"), exported(tmp_path / "tiny", "model=tiny")]
    run([sys.executable, "-c", READ_WITH_OLDER, *folders], env=environment(installed_peers("older_transformers")))
    for folder in folders:
        logits, chat = torch.load(folder / "older.pt")
        expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(IDS).logits
        assert_close(logits, expected, atol=1e-3, rtol=1e-3, msg=lambda text, folder=folder: f"{folder}: {text}")
        own = AutoTokenizer.from_pretrained(folder).apply_chat_template([{"role": "user", "content": "Hi 12"}])
        assert chat == own["input_ids"], folder

"""Making a finished run longer, and starting a run from another's weights."""

import json
import shutil
from pathlib import Path

import pytest

from harness.cli.main import main
from harness.distributed.world import World
from harness.losses.draft.files import load_draft
from harness.run.build import build_trainer, prepare_data
from harness.run.spec import load_config
from tests.support.launch import OWN, TRAIN, read_lines, run_json, run_ranks

SMALL = [*OWN, "train.steps=10", "optim.lr=0.05", "wandb.mode=disabled", "hydra.run.dir=run"]


def column(folder, name="train/loss"):
    return [row.get(name) for row in read_lines(folder / "metrics.jsonl")]


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


@pytest.mark.slow
def test_at_a_constant_rate_a_longer_run_is_the_long_one(train, tmp_path):
    constant = [*SMALL, "optim.schedule=constant", "optim._target_=torch.optim.SGD", "+optim.momentum=0.9"]
    train(*constant, "optim.warmup=3", "train.steps=16", "hydra.run.dir=long")
    train(*constant, "optim.warmup=0.3")
    assert "has finished 10 steps, and 9 are now asked for" in train("resume=run", "train.steps=9")[1]
    code, printed = train("resume=run", "train.steps=16")
    run, long = tmp_path / "run", tmp_path / "long"
    assert (code, "jumps" in printed, run_json(run)["status"], run_json(run)["steps"]) == (0, False, "finished", 16)
    assert column(run) == column(long)
    assert column(run, "eval/loss")[-1] == column(long, "eval/loss")[-1]
    assert (run / "export/model.safetensors").read_bytes() == (long / "export/model.safetensors").read_bytes()
    assert (run / "export-before-resume1/model.safetensors").exists()


def test_wsd_goes_on_from_its_stable_phase_and_a_jump_is_named(train, tmp_path):
    wsd = [*SMALL, "optim.schedule=wsd", "optim.warmup=2", "optim.decay=4", "checkpoint.every=1", "checkpoint.keep=1"]
    train(*wsd, "train.steps=20", "hydra.run.dir=long")
    train(*wsd)
    printed = train("resume=run", "train.steps=20", "train.stop_after=12")[1]
    assert "The learning rate jumps from 0.0125 at step 10 to 0.05 at step 11." in printed
    assert "harness train resume=run/checkpoints/step-000006 train.steps=20" in printed
    assert "newest intact" in train("resume=run/checkpoints/step-000012")[1]
    code, printed = train("resume=run/checkpoints/step-000006", "train.steps=20")
    assert (code, "jumps" in printed) == (0, False)
    assert column(tmp_path / "run") == column(tmp_path / "long")
    assert {"step-000016", "step-000020", "superseded-step-000012"} <= set(checkpoints(tmp_path / "run"))
    assert len(read_lines(tmp_path / "run/metrics-before-resume1.jsonl")) == 11


@pytest.mark.slow
def test_without_its_last_checkpoint_a_run_trains_steps_again_or_is_refused(train, tmp_path):
    train(*SMALL, "checkpoint.every=4")
    shutil.rmtree(tmp_path / "run/checkpoints/step-000010")
    assert "steps 9 to 10 are trained again" in train("resume=run", "train.steps=12")[1]
    shutil.rmtree(tmp_path / "run/checkpoints")
    before = run_json(tmp_path / "run")
    assert "init_from=" in train("resume=run", "train.steps=14")[1]
    assert "optim._target_ (adamw -> muon)" in train("resume=run", "train.steps=14", "optim=muon")[1]
    assert "init_from (null -> " in train("resume=run", "train.steps=14", "init_from=run")[1]
    assert run_json(tmp_path / "run") == before


@pytest.mark.parametrize("kept", ["true", pytest.param("false", marks=pytest.mark.slow)])
def test_a_run_from_anothers_weights_resumes_and_repeats_once_that_is_gone(train, tmp_path, kept):
    train(*SMALL, f"checkpoint.keep_finished={kept}", "hydra.run.dir=first")
    last = column(tmp_path / "first", "eval/loss")[-1]
    assert (
        "shapes differ in table.weight ([260, 4] there, [260, 5] here)"
        in train(*SMALL, "init_from=first", "+loss.width=5")[1]
    )
    assert (
        "The learning rate jumps from 0.00122 in init_from to 0.05"
        in train(*SMALL, "init_from=first", "train.stop_after=4")[1]
    )
    shutil.rmtree(tmp_path / "first")
    train("resume=run")
    train("repeat=run", "hydra.run.dir=again")
    assert column(tmp_path / "run", "eval/loss")[0] == last
    assert column(tmp_path / "run") == column(tmp_path / "again")
    assert "init_from=first: " in train(*SMALL, "init_from=first", "hydra.run.dir=third")[1]


@pytest.mark.slow
def test_dpo_from_an_sft_run_on_another_layout_has_that_as_its_reference(tmp_path, capsys):
    small = ["model=tiny", "train.steps=4", "optim.lr=1e-2", "data.eval_max_examples=4", "wandb.mode=disabled"]
    run_ranks(1, TRAIN, "loss=sft", *small, "hydra.run.dir=sft", cwd=tmp_path)
    dpo = [TRAIN, "loss=dpo", *small, "optim.lr=1e-4", "parallel=fsdp"]
    run_ranks(2, *dpo, "hydra.run.dir=base", cwd=tmp_path)  # fills the cache with the base model's scores
    run_ranks(2, *dpo, "model.name=sft/export", "hydra.run.dir=exported", cwd=tmp_path)
    run_ranks(2, *dpo, "init_from=sft", "train.stop_after=2", "hydra.run.dir=run", cwd=tmp_path)
    shutil.rmtree(tmp_path / "sft/checkpoints")
    run_ranks(2, TRAIN, "resume=run", "data.cache_dir=empty", cwd=tmp_path)
    assert column(tmp_path / "run") == column(tmp_path / "exported") != column(tmp_path / "base")
    main(["evaluate", "--json", str(tmp_path / "run")])
    margin = column(tmp_path / "run", "eval/reward_margin")[-1]
    assert json.loads(capsys.readouterr().out)["eval/reward_margin"] == pytest.approx(margin, abs=1e-4)


@pytest.mark.slow
def test_an_adapter_under_muon_and_fsdp_goes_on_and_evaluates_from_its_export(tmp_path, capsys):
    small = ["loss=dpo", "model=tiny", "data.eval_max_examples=4", "wandb.mode=disabled", "optim.schedule=constant"]
    lora = [TRAIN, *small, "adapter=lora", "optim=muon", "optim.lr=1e-2", "optim.warmup=0", "parallel=fsdp"]
    run_ranks(2, *lora, "train.steps=4", "checkpoint.keep_finished=false", "hydra.run.dir=long", cwd=tmp_path)
    run_ranks(2, *lora, "train.steps=2", "hydra.run.dir=run", cwd=tmp_path)
    run_ranks(2, TRAIN, "resume=run", "train.steps=4", cwd=tmp_path)
    assert column(tmp_path / "run") == column(tmp_path / "long")
    main(["evaluate", "--json", str(tmp_path / "long")])
    margin = column(tmp_path / "run", "eval/reward_margin")[-1]
    assert json.loads(capsys.readouterr().out)["eval/reward_margin"] == pytest.approx(margin, rel=1e-3)


@pytest.mark.slow
def test_a_draft_keeps_its_vocabulary_on_other_data(train):
    draft = ["loss=dflash", "model=tiny", "loss.draft_vocab_size=40", "loss.decode_prompts=0", "train.steps=1"]
    train(*draft, "wandb.mode=disabled", "data.eval_max_examples=2", "hydra.run.dir=run")
    config = load_config([*draft, "init_from=run", "data.builtin=instructions"])
    context, saved = prepare_data(config, World()), load_draft(Path("run/export")).tokens.tolist()
    assert build_trainer(config, context).loss.head.tokens.tolist() == saved
    assert config.loss.build(context).head.tokens.tolist() != saved

"""`loss.regenerate`, and the first run that uses it."""

import json
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from harness.config.check import check
from harness.config.compose import Composer, without_required_keys
from harness.distributed.world import World
from harness.io.run_folder import RunRecord
from harness.losses.draft.target import Target
from harness.run.build import prepare_data
from harness.run.config import Config
from harness.run.spec import load_config, load_recorded_job
from tests.support.families import save_family
from tests.support.launch import TRAIN, read_lines, run_ranks, write_lines
from tests.support.scenarios import settings_of, train_all

PROMPT = 5


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("regenerated"), np.random.default_rng(0)
    rows = [
        {"input_ids": rng.integers(4, 260, PROMPT + n).tolist(), "loss_mask": [0] * PROMPT + [1] * n}
        for n in range(4, 14)
    ]
    data = [write_lines(folder / "data.jsonl", rows), "data.eval_fraction=0.3", "loader.batch_size=3"]
    draft = ["loss.regenerate=true", "loss.draft_vocab_size=20", "loss.feature_cache=true", "loss.decode_prompts=0"]
    return [save_family(folder / "target", "llama"), *data, *draft]


def build(*overrides):
    config = check(Config, settings_of(*overrides))
    context = prepare_data(config, World())
    return config.loss.build(context), context


@torch.no_grad()
def test_the_examples_of_a_run_get_the_targets_greedy_answers(job, tmp_path, monkeypatch):
    job = [*job, f"data.cache_dir='{tmp_path}'", "train.steps=2"]
    loss, context = build(*job)
    used = {int(position) for step in context.training.plan.steps(2) for position in step.positions}
    assert len(used) < len(context.splits.train)
    for position in range(len(context.splits.train)):
        (new,), (old,) = (data[position].documents for data in (context.training.loader.dataset, context.splits.train))
        assert (len(new.ids), new.ids[:PROMPT].tolist()) == (len(old.ids), old.ids[:PROMPT].tolist())
        best = loss.target.model.model(torch.from_numpy(new.ids)[None]).logits[0].argmax(dim=1).roll(1).numpy()
        assert (best == new.ids)[new.targets].all() == (position in used)
        assert new.targets.argmax() == PROMPT

    monkeypatch.setattr(
        Target, "answerer", lambda *_: pytest.fail("It answers again.")
    )  # a second job reads the answers
    assert torch.equal(build(*job)[0].draft.d2t, loss.draft.d2t)


@pytest.mark.slow
def test_it_trains_alike_on_any_number_of_ranks(job, tmp_path):
    alone, spread = (
        train_all({"": settings_of(*job, f"data.cache_dir='{tmp_path}/{ranks}'", "train.steps=3")}, ranks, tmp_path)[""]
        for ranks in (1, 2)
    )
    for ours, theirs in zip(alone.numbers[1:], spread.numbers[1:], strict=True):
        assert ours["train/loss"] == pytest.approx(theirs["train/loss"], rel=1e-4)


@pytest.mark.slow
def test_a_longer_run_keeps_the_vocabulary_of_its_checkpoint(job, tmp_path):
    """It answers more prompts, whose most frequent tokens are others."""
    assert not torch.equal(*(build(*job, f"train.steps={steps}")[0].draft.d2t for steps in (1, 3)))
    run_ranks(1, TRAIN, *job, "train.steps=1", "optim.lr=0", "wandb.mode=disabled", f"hydra.run.dir='{tmp_path}'")
    run_ranks(1, TRAIN, f"resume='{tmp_path}'", "train.steps=3")
    first, *_, last = read_lines(tmp_path / "metrics.jsonl")
    evaluated = json.loads(run_ranks(1, "-m", "harness.cli.evaluate", "--json", tmp_path).stdout)
    assert [last["eval/loss"], evaluated["eval/loss"]] == pytest.approx([first["eval/loss"]] * 2, rel=1e-5)


@pytest.mark.parametrize(
    "override",
    ["model=tiny", "model=qwen3_4b", "data.path=x", "data.mix.a=x", "data.builtin=instructions", "loss.warm_start=x"],
)
def test_only_a_first_run_gets_the_demos_settings(override):
    first, other = (Composer().compose(overrides) for overrides in ([], [override]))
    assert (first["loss"]["regenerate"], other["loss"]["regenerate"]) == (True, False)
    assert (other["loss"]["draft_vocab_size"], other["data"]["limit"], other["loss"]["row_loss"]) == (None, None, "ce")


def test_other_losses_recipes_and_own_data_files_keep_their_values(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "mine.yaml").write_text("defaults: [text, _self_]\nlimit: 50\n")
    assert Composer(config_dir=str(tmp_path)).compose(["data=mine"])["data"]["limit"] == 50
    with without_required_keys():
        for override in ("loss=sft", "experiment=dspark_smollm2"):
            assert Composer().compose([override])["data"]["limit"] is None


def test_a_first_run_keeps_its_settings_when_its_model_moves():
    settings = Composer().compose([])
    metadata = {"overrides": [], "composer": {}}
    record = Mock(RunRecord, settings=settings, metadata=metadata, working_directory=Path.cwd(), hub_commit=None)
    record.configure_mock(hidden_keys=[], template_date=None)
    moved = load_recorded_job(record, ["model.name=someone/copy"]).config
    assert moved.loss == load_config([]).loss

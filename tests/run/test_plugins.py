"""A user's own loss, collator, data source and observer, from their own folder."""

import json

import pytest

from harness.cli.main import main
from harness.config.check import check
from harness.config.compose import Composer
from harness.data.config import DataConfig
from harness.distributed.world import World
from harness.errors import UserError
from harness.losses.config import LossConfig
from harness.run.build import build_trainer, prepare_data
from harness.run.spec import load_config
from harness.run.warnings import quality_warnings
from tests.support.launch import OWN, OWN_CONF
from tests.support.scenarios import train

COMPOSER = Composer(config_dir=OWN_CONF)
OBSERVER = "+observers.mine._target_=parts.Signaller +observers.mine.rank=0"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("loss.falt=none", r"loss\.falt is not a config key. Did you mean loss\.fault\?"),
        ("+loss.widht=3", r"Did you mean loss\.width\?"),
        ("+loss.width=wide", "must be a whole number"),
        ("loss.fault=local_men", "Did you mean loss.fault=local_mean"),
        ("~loss.fault", r"loss\.fault is missing"),
        ("collator=shortest +collator.plaec=0", r"Did you mean collator\.place\?"),
        ("+data.cuont=3", r"Did you mean data\.count\?"),
        ("+data.path=x.jsonl", "takes no `path`"),
        (f"{OBSERVER} +observers.mine.stpe=1", r"Did you mean observers\.mine\.step\?"),
        ("+observers.mine.step=1", r"observers\.mine\._target_ is missing"),
        ("loss._target_=parts.Missing", "cannot be imported"),
    ],
)
def test_keys_are_checked_against_the_signature(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config([*OWN[2:], *overrides.split()], COMPOSER)


def test_own_records_and_an_own_collator_train_a_built_in_loss():
    common = ["loss=sft", "model=tiny", "data=sums", "+data.eval_fraction=0.2", "train.epochs=1", "optim.lr=0"]
    ours, theirs = (train(COMPOSER.compose([*common, f"collator={name}"])) for name in ("packed", "shortest"))
    assert sum(map(len, theirs.indices)) + theirs.numbers[0]["eval/examples"] == 40
    assert theirs.numbers[1]["train/loss"] == pytest.approx(ours.numbers[1]["train/loss"], rel=1e-5)


def test_a_loss_file_needs_only_its_target(tmp_path):
    (tmp_path / "loss").mkdir()
    (tmp_path / "loss" / "bare.yaml").write_text("_target_: parts.Signaller")
    assert Composer(config_dir=str(tmp_path)).compose(["loss=bare"])["loss"]["name"] == "own"


def test_a_loss_that_is_built_in_evaluation_mode_starts_in_training_mode(monkeypatch):
    config = load_config(OWN[2:], COMPOSER)
    build = type(config.loss).build
    monkeypatch.setattr(type(config.loss), "build", lambda *arguments: build(*arguments).eval())
    assert build_trainer(config, prepare_data(config, World())).loss.training


def test_a_misspelt_quality_is_named(monkeypatch):
    config = load_config(OWN[2:], COMPOSER)
    assert not list(quality_warnings(config, {"eval/loss": 1}))
    monkeypatch.setattr(config.loss.call.target, "quality", ("eval/acuracy", True), raising=False)
    config = load_config(OWN[2:], COMPOSER)
    (warning,) = quality_warnings(config, {"eval/loss": 1, "eval/accuracy": 1})
    assert warning.endswith("Did you mean eval/accuracy?")


def test_the_data_command_shows_own_records(capsys):
    main(["data", "--json", *OWN])
    assert json.loads(capsys.readouterr().out)["examples"] == 40


def test_a_target_of_the_wrong_kind_is_named():
    with pytest.raises(UserError, match=r"collator\._target_ gave a generator. It must give a .*Collator"):
        train(COMPOSER.compose([*OWN[2:], "collator=single", "collator._target_=parts.sums", "+collator.count=1"]))


def takes_context(context):
    return context


def has_a_default(workshop, context=8):
    return workshop, context


@pytest.mark.parametrize(
    ("target", "keys", "expected"),
    [
        ("takes_context", {}, "ours"),
        ("takes_context", {"context": 4}, 4),
        ("has_a_default", {}, ("ours", 8)),
        ("has_a_default", {"context": 4}, ("ours", 4)),
    ],
)
def test_a_parameter_named_context_may_be_a_config_key(target, keys, expected):
    config = check(LossConfig, {"_target_": f"{__name__}.{target}", "name": "own", **keys})
    assert config.invoke(context="ours", workshop="ours") == expected


def takes_newer_keys(limit: float, format: str = "csv"):
    return limit, format


def test_a_targets_parameter_hides_a_key_that_is_newer_than_it():
    config = check(DataConfig, {"_target_": f"{__name__}.takes_newer_keys", "limit": 0.5})
    assert (config.invoke(), config.limit, config.format) == ((0.5, "csv"), None, "auto")

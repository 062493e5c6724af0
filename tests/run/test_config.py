import dataclasses
import re
import sys

import pytest

from harness.config.check import check
from harness.config.command import Command
from harness.config.compose import CONF, Composer, resolve
from harness.errors import UserError
from harness.run.config import Config
from harness.run.launch import check_output_folder
from harness.run.spec import load_config
from harness.run.warnings import demo_size_warnings, idle_override_warnings
from tests.support.launch import TRAIN, run

LOSSES = sorted(path.stem for path in (CONF / "loss").glob("*.yaml"))
EXPERIMENTS = sorted(path.stem for path in (CONF / "experiment").glob("*.yaml"))


def unchecked_paths(*overrides):
    return check(Config, Composer().compose(overrides))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optim.lrr=1", "optim.lrr is not a config key. Did you mean optim.lr?"),
        ("+optim.lrr=1", "Did you mean optim.lr?"),
        ("++optm.lr=1", "optm.lr is not a config key. Did you mean optim.lr?"),
        ("train.lr=1", "Did you mean optim.lr?"),
        ("loss=sft diag.stragler.interval=5", "Did you mean diag.straggler.interval?"),
        ("+loss.blok_size=5", "Did you mean loss.block_size?"),
        ("wandb.label=x", "wandb.label is not a config key. The keys of wandb are mode, project, entity, tags,"),
        ("checkpoint.name=x", "checkpoint.name is not a config key. The keys of checkpoint are every, minutes,"),
        ("eval.batch_size=1", "eval.batch_size is not a config key. The keys of eval are every."),
        ("save.every=1", "save.every is not a config key. The keys at the top are seed,"),
        ("straggler.interval=1", "Did you mean diag.straggler.interval?"),
        ("los=sft", "Did you mean loss?"),
        ("loss=dsprak", "Did you mean loss=dspark?"),
        ("experiment=dspark_qwen4b", "Did you mean experiment=dspark_qwen3_4b?"),
        ("optim.schedule=cosin", "Did you mean optim.schedule=cosine?"),
        ("train.precision=fp16", "one of fp32, bf16"),
        ("train.steps=0", "train.steps=0 is not valid: it must be at least 1"),
        ("train.steps=2.5", "a whole number"),
        ("train.steps=true", "a whole number"),
        ("optim.lr=nan", "a finite number"),
        ("optim.lr=-1", "at least 0"),
        ("optim.betas=[0.9,1]", "optim.betas[1]=1 is not valid"),
        ("diag.straggler=5", "a section of keys"),
        ("~seed", "seed is missing"),
        ("+hydra.sweeper.params.seed=1", "cannot apply +hydra.sweeper.params.seed=1 to a section that is null"),
        ("hydra.sweeper.params={seed:1} seed=2", "cannot apply hydra.sweeper.params={seed:1} to a section"),
        ("seed", "Write key=value"),
        ("seed=0,1", "--multirun"),
        ("data.path=é.jsonl", "\"data.path='é.jsonl'\""),
        ("seed=${nowhere}", "nowhere"),
        ("data.template_args.enable_thinking=false", "+data.template_args.enable_thinking=false"),
        ("model=tiny optim.warmup=200", "longer than the run, of 100 steps"),
        ("loader.tokens=512", "or use loader=tokens"),
        ("loader=tokens loader.batch_size=4", "or use loader=examples"),
        ("loss.target_layer_ids=[3,1,1]", "loss.target_layer_ids=[1,3]"),
        ("loss=dflash loss.block_size=1", "proposes nothing"),
        ("loss=dpo loss.variant=ipo loss.label_smoothing=0.1", "has no effect"),
        ("loss=dpo loss.gamma_beta_ratio=0.1", "loss.variant=simpo"),
        ("loss=ibot collator.local_area=[0.4,0.1]", "the lower first"),
        ("loss=ibot collator.blur=[0.5]", "must be three probabilities"),
        ("loss=ibot data.window=[0,4095]", "Set data.path too"),
        ("loss=ibot data.path=nowhere", "data.path=nowhere matches no file"),
        ("loss=ibot loss.head.patch_bottleneck=8", "loss.head.separate=true"),
        ("loss=ibot model.vit.heads=5", "must be a multiple of model.vit.heads=5"),
        ("train.device=npu autoload=false", "needs torch_npu"),
        ("wandb.project=team/name", "wandb.entity"),
        ("model.name=./nowhere", "is not a folder"),
        ("data.path=nowhere.jsonl", "nowhere.jsonl"),
        ("collator._target_=math.pi", "must be a class or a function"),
        ("experiment=dspark_qwen3_4b", "data.path has no default in this recipe"),
    ],
)
def test_a_mistake_is_refused_with_its_cure(overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config(overrides.split())


def test_numbers_as_people_type_them():
    config = load_config(["train.steps=1e3", "optim.lr=1", "wandb.project=2024"])
    assert (config.train.steps, config.optim.lr, config.wandb.project) == (1000, 1.0, "2024")
    assert (type(config.train.steps), type(config.optim.lr)) == (int, float)


@pytest.mark.parametrize("loss", LOSSES)
def test_every_loss_composes_with_a_token_budget(loss):
    config = load_config([f"loss={loss}", "loader=tokens"])
    assert (config.loss.name, config.loader.batch_size) == (loss, None)


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_every_experiment_composes(experiment):
    config = unchecked_paths(f"experiment={experiment}", "data.path=any")
    assert config.data.choice == ("images" if config.loss.name == "ibot" else "text")
    assert config.loss.name == "ibot" or experiment.startswith(config.loss.name)


def test_the_published_recipes_hold_the_published_settings():
    tulu = unchecked_paths("experiment=dpo_tulu3_7b", "data.path=any")
    assert (tulu.optim.lr, tulu.optim.schedule, tulu.loader.batch_size, tulu.data.max_length) == (
        5e-7,
        "linear",
        128,
        2048,
    )
    paper = unchecked_paths("experiment=dspark_qwen3_8b", "data.path=any")
    assert (paper.model.name, paper.loader.batch_size, paper.train.epochs) == ("Qwen/Qwen3-8B", 512, 10)
    wanted = {"num_layers": 5, "block_size": 7, "num_anchors": 512, "markov_rank": 256, "loss_decay_gamma": 4}
    assert wanted.items() <= dataclasses.asdict(paper.loss).items()


def test_each_job_of_a_sweep_is_composed():
    command = Command(Composer(), ["loss=dspark,sft", "seed=range(2)", "wandb.project='a b'"], multirun=True)
    jobs = [resolve(command.config(point)) for point in command.grid()]
    assert [(job["loss"]["name"], job["seed"]) for job in jobs] == [
        ("dspark", 0),
        ("dspark", 1),
        ("sft", 0),
        ("sft", 1),
    ]
    assert jobs[0]["wandb"]["project"] == "a b"


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ("seed=1", None),
        ("model=tiny", None),
        ("model.name=my/model", ["train.steps=100", "loss.num_layers=1", "dspark_qwen3_4b"]),
        ("model.name=my/model loss=dpo train.epochs=1", ["optim.lr", "dpo_tulu3_7b"]),
        ("experiment=dspark_qwen3_4b data.path=any", None),
        ("loss=ibot model=dinov2_small", ["loss.head.prototypes=256", "dinov2_continue"]),
        ("loss=ibot model=vit_small", ["optim.lr", "dinov2_vits16"]),
        ("experiment=dinov2_continue data.path=any", None),
        ("experiment=fashion_mnist", None),
    ],
)
def test_demo_sizes_are_pointed_out_for_a_users_own_model(overrides, named):
    settings = Composer().compose(overrides.split())
    warnings = list(demo_size_warnings(check(Config, settings), settings, Composer()))
    assert len(warnings) == (named is not None)
    assert all(words in warnings[0] for words in named or [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["+optim.lrr=1"], "Did you mean optim.lr?"),
        (["loss=ibot", "loss.freeze_backbone=2.5"], "Did you mean loss.freeze_backbone=2?"),
        (["-m", "train.steps=5,0"], "at least 1"),
        (["-m", "autoload=true,false"], "swept"),
    ],
)
def test_a_mistake_is_refused_before_torch_is_imported(tmp_path, arguments, message):
    done = run([sys.executable, "-X", "importtime", TRAIN, *arguments], cwd=tmp_path, check=False)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert message in done.stderr
    assert "hydra" in imported
    assert "torch" not in imported


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_group_choices_win_over_a_recipe(experiment):
    recipe = [f"experiment={experiment}", "data.path=any"]
    reads_text = unchecked_paths(*recipe).data.choice == "text"
    config = unchecked_paths(*recipe, "model=tiny", *["collator=single"] * reads_text)
    assert config.model.name == "builtin:tiny"


@pytest.mark.parametrize(
    ("overrides", "keys"),
    [
        ("experiment=dspark_smollm2 data.path=any train.steps=10", ["train.steps"]),
        (
            "diag=minimal diag.straggler.interval=5 data.builtin=passages data.path=any",
            ["diag.straggler.interval", "data.builtin"],
        ),
        (
            "loss=ibot model.name=my/model model.vit.depth=2 loss.centre_momentum=0.5",
            ["model.vit.depth", "loss.centre_momentum"],
        ),
        (
            "loss=domino loss.lambda_base=0 loss.lambda_base_decay=0.2 loss.decode_prompts=0 loss.decode_tokens=9",
            ["loss.lambda_base_decay", "loss.decode_tokens"],
        ),
        ("loss=ibot loss.probe.steps=0 loss.probe.views=2", ["loss.probe.views"]),
        ("optim.schedule=constant optim.min_lr=1e-6", ["optim.min_lr"]),
        ("train.steps=10 diag.straggler.enabled=false loss=sft data.path=any", []),
    ],
)
def test_an_override_that_is_switched_off_draws_a_warning(overrides, keys):
    warnings = idle_override_warnings(unchecked_paths(*overrides.split()), overrides.split())
    assert [warning.partition(" has no effect")[0] for warning in warnings] == keys


def test_a_folder_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    check_output_folder([f"hydra.run.dir='{tmp_path}/new/${{seed}}'"], sweep=False)
    with pytest.raises(UserError, match=r"file, which is not a writable folder\. Set hydra\.sweep\.dir"):
        check_output_folder([f"hydra.sweep.dir='{tmp_path}/file/sweep'"], sweep=True)

"""The loop and the loss contract, on one rank."""

import dataclasses
import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from harness.data.collators import PackedCollator, PaddedCollator
from harness.data.loader import Loader
from harness.data.plan import Plan
from harness.distributed.parallel import DdpParallel, Parallel
from harness.distributed.tensors import move, precision
from harness.distributed.world import World
from harness.engine.loss import Loss, Output, ParameterGroup, Prepared, Ratio
from harness.engine.observer import Findings
from harness.engine.optim import Optimizer, learning_rate
from harness.engine.trainer import DataFeed, Trainer
from harness.errors import UserError
from harness.io.run_folder import RunFolder
from harness.report.files import MetricsFile
from harness.run.spec import load_config
from tests.support.launch import read_lines
from tests.support.scenarios import settings_of, train
from tests.support.text import ListDataset, a_step, random_examples


class Distilled(Loss):
    """Shaped like self-distillation: a teacher pass over the whole step, two denominators, an averaged teacher."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.student, self.head = nn.Embedding(200, 4), nn.Linear(4, 1)
        self.teacher = nn.Embedding(200, 4).requires_grad_(False)

    def prepare(self, batches, step):
        views = [self.teacher(batch.input_ids[batch.loss_mask]) for batch in batches]
        centre = step.world.sum(torch.cat(views).sum(dim=0)) / 100
        return [
            Prepared((batch, view - centre), {"tokens": len(view), "examples": len(batch.index)})
            for batch, view in zip(batches, views, strict=True)
        ]

    def forward(self, inputs):
        batch, target = inputs
        errors = (self.student(batch.input_ids[batch.loss_mask]) - target).square().sum(dim=1)
        firsts = self.head(self.student(batch.input_ids[:, 0])).square()
        return Output({"tokens": errors.sum(), "examples": firsts.sum()}, {"error": Ratio(errors.sum(), len(errors))})

    def after_update(self, step):
        self.teacher.weight.lerp_(self.student.weight, 0.5)

    def parameter_groups(self):
        frozen_at_first = ParameterGroup(list(self.head.parameters()), lr_scale=lambda step: float(step.number > 1))
        return [ParameterGroup([self.student.weight]), frozen_at_first]

    def clipping_groups(self):
        return [[self.student.weight], list(self.head.parameters())]

    def evaluate(self, step):
        return Findings({"extra": 7.0}, {"table": [{"a": 1}]}, {"picture": np.full((2, 3, 3), 9, np.uint8)})


def trainer_for(loss, *overrides):
    config, dataset = (
        load_config(["loader.batch_size=6", "train.steps=3", *overrides]),
        ListDataset(random_examples(range(3, 15))),
    )
    feed = DataFeed(Plan(dataset.lengths, config.loader, 0), Loader(dataset, PaddedCollator(999), config.loader, 0, 1))
    optimizer = Optimizer(loss, config.optim, torch.device("cpu"))
    return Trainer(Parallel(loss, World()), optimizer, feed, feed, config.train.steps, 0, 0, torch.float32)


def test_a_step_wide_teacher_pass_survives_accumulation():
    whole, pieces = Distilled(), Distilled()
    trainer_for(whole, "optim.lr=0.1").fit([])
    trainer_for(pieces, "optim.lr=0.1", "loader.micro_batch_size=4").fit([])
    assert_close(pieces.state_dict(), whole.state_dict())
    assert not torch.allclose(whole.teacher.weight, Distilled().teacher.weight)


def test_a_step_is_clipped_adamw_on_each_term_over_its_own_denominator():
    ours, plain = Distilled(), Distilled()
    trainer = trainer_for(
        ours, "optim.lr=0.1", "optim.weight_decay=0.2", "optim.clip=0.01", "optim.eps=1e-3", "train.steps=2"
    )
    trainer.fit([])

    adamw = torch.optim.AdamW(
        [{"params": part.parameters()} for part in (plain.student, plain.head)], eps=1e-3, weight_decay=0.2
    )
    for share, rates in zip(
        trainer.training.loader.iterate(trainer.training.plan.steps(2)), [(0.1, 0), (0.05, 0.05)], strict=True
    ):
        (ready,) = plain.prepare(share.batches, a_step())
        adamw.zero_grad()
        sum(value / ready.denominators[term] for term, value in plain(ready.inputs).terms.items()).backward()
        for group, rate in zip(adamw.param_groups, rates, strict=True):
            nn.utils.clip_grad_norm_(group["params"], 0.01)
            group["lr"] = rate
        adamw.step()
        plain.teacher.weight.lerp_(plain.student.weight.detach(), 0.5)
    assert_close(ours.state_dict(), plain.state_dict())


def test_a_losss_own_numbers_tables_and_pictures_reach_the_folder(tmp_path):
    with MetricsFile(RunFolder(tmp_path)) as file:
        trainer_for(Distilled()).fit([file])
    last = read_lines(tmp_path / "metrics.jsonl")[-1]
    assert (last["step"], last["eval/extra"], last["eval/examples"]) == (3, 7, 12)
    assert json.loads((tmp_path / "media" / "eval-table" / "step3.json").read_text())["rows"] == [{"a": 1}]
    with Image.open(tmp_path / "media" / "eval-picture" / "step3.png") as picture:
        assert picture.getpixel((2, 1)) == (9, 9, 9)


def test_a_non_finite_term_stops_the_run_before_the_update():
    loss = Distilled()
    loss.head.bias.data.fill_(math.inf)
    with pytest.raises(UserError, match=r"term 'examples' is inf on rank 0, with examples \[.*\], at step 1"):
        trainer_for(loss).fit([])
    assert torch.equal(loss.student.weight, Distilled().student.weight)


def test_a_gradient_that_alone_is_not_finite_is_traced_to_its_parameter_and_skipped():
    class Steep(Distilled):
        def forward(self, inputs):
            terms, metrics = super().forward(inputs)
            return Output({**terms, "examples": terms["examples"] + (self.head.bias * 0).sqrt().sum()}, metrics)

    loss, history = Steep(), []
    trainer = dataclasses.replace(trainer_for(loss), skip_limit=3)
    trainer.fit([SimpleNamespace(on_step=history.append)])
    assert "gradient of head.bias is not finite on rank 0, with examples" in history[1].alerts[0]
    assert history[-1].numbers["train/skipped_steps"] == 3
    assert_close(loss.state_dict(), Distilled().state_dict(), rtol=0, atol=0)


def test_the_model_is_exported_before_a_last_evaluation_that_may_fail():
    class Failing(Distilled):
        def conclude(self, weights, step, evaluation):
            raise MemoryError(f"{evaluation['examples']} examples")

    loss, exported = Failing(), {}
    with pytest.raises(MemoryError, match="12 examples"):
        trainer_for(loss).fit([], exported.update)
    assert_close(exported, dict(loss.state_dict()))


def test_a_term_without_a_denominator_is_named():
    class Careless(Distilled):
        def forward(self, inputs):
            return Output({"total": super().forward(inputs).terms["tokens"]}, {})

    with pytest.raises(UserError, match=r"terms \['total'\] but prepared denominators for \['examples', 'tokens'\]"):
        trainer_for(Careless()).fit([])


@pytest.mark.parametrize("name", ["loss", "grad_norm", "examples"])
def test_a_metric_may_not_take_a_name_of_the_engines(name):
    class Shadowing(Distilled):
        def forward(self, inputs):
            terms, metrics = super().forward(inputs)
            return Output(terms, {name: metrics["error"]})

    with pytest.raises(UserError, match=f"metric named '{name}'.*Rename it"):
        trainer_for(Shadowing()).fit([])


def test_the_default_export_takes_tied_and_transposed_weights(tmp_path):
    matrix = torch.arange(6.0).view(2, 3)
    weights = {"one": matrix, "tied": matrix, "transposed": matrix.T}
    Distilled().export(weights, tmp_path)
    assert_close(load_file(tmp_path / "model.safetensors"), weights)


def test_under_ddp_a_parameter_without_gradient_is_named():
    class Skipping(Distilled):
        def forward(self, inputs):
            terms, metrics = super().forward(inputs)
            return Output({**terms, "examples": terms["examples"].detach()}, metrics)

    trainer = trainer_for(Skipping())
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        trainer.parallel = DdpParallel(trainer.loss, World())
        with pytest.raises(UserError, match=r"no gradient to head\.bias, head\.weight"):
            trainer.fit([])
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("overrides", "rates"),
    [
        ("optim.schedule=linear optim.warmup=2", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("optim.schedule=cosine optim.warmup=0.5", [1 / 3, 2 / 3, 1, 1, 0.75, 0.25]),
        ("optim.schedule=linear optim.warmup=0 optim.final_lr_share=0.4", [1, 0.9, 0.8, 0.7, 0.6, 0.5]),
        ("optim.schedule=wsd optim.warmup=2 optim.decay=0.5", [0.5, 1, 1, 1, 2 / 3, 1 / 3]),
        ("optim.schedule=constant optim.warmup=6", [step / 6 for step in range(1, 7)]),
    ],
)
def test_schedules(overrides, rates):
    config = load_config(["optim.lr=1", *overrides.split()]).optim
    assert [learning_rate(config, step, 6) for step in range(1, 7)] == pytest.approx(rates)


def test_precision_follows_the_device_unless_set():
    auto, fixed = load_config([]), load_config(["train.precision=fp32"])
    cases = [(auto, "cpu"), (auto, "cuda"), (fixed, "cuda")]
    assert [precision(config.train.precision, torch.device(device)) for config, device in cases] == [
        "fp32",
        "bf16",
        "fp32",
    ]


@pytest.mark.parametrize("loss", ["dspark", "domino", "dpace", "sft", "dpo"])
def test_bf16_stays_close_to_fp32_and_keeps_float32_weights(loss):
    common = [f"loss={loss}", "train.steps=1", "data.eval_fraction=0", "data.max_length=128"]
    full, half = (train(settings_of(*common, f"train.precision={name}")) for name in ("fp32", "bf16"))
    assert half.numbers[1]["train/loss"] == pytest.approx(full.numbers[1]["train/loss"], rel=0.02)
    assert 1e-4 < (half.gradients[0] - full.gradients[0]).norm() / full.gradients[0].norm() < 0.2
    assert half.weights[-1].dtype == torch.float32


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["loss=dspark", "loss=sft loss.activation_checkpointing=true"])
def test_fixed_rows_compile_nothing_after_step_2(loss, monkeypatch):
    common = [*loss.split(), "collator.fixed_length=true", "collator.max_tokens=1024", "data.eval_max_examples=3"]
    settings = settings_of(*common, "train.steps=7", "eval.every=3", "loader.batch_size=3", "data.max_length=1000")
    eager, compiled_by_step, step = train(settings), [], Trainer.train_step
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()

    def counting(self, *arguments):
        record = step(self, *arguments)
        compiled_by_step.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
        return record

    monkeypatch.setattr(Trainer, "train_step", counting)
    settings["train"]["compile"] = True
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        compiled = train(settings)
    assert 0 < compiled_by_step[1] == torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert compiled.numbers[-1]["eval/loss"] == pytest.approx(eager.numbers[-1]["eval/loss"], rel=1e-4)


def test_move_reaches_every_tensor_and_leaves_the_rest():
    batch, step, array = PackedCollator(9, False)(random_examples([4])), a_step(), np.ones(2)
    moved = move({"a": [batch, Ratio(torch.ones(1), 2.0)], "b": (step, array)}, torch.device("meta"))
    assert all(tensor.is_meta for tensor in (moved["a"][0].input_ids, moved["a"][0].index, moved["a"][1].numerator))
    assert moved["a"][0].spans == batch.spans
    assert moved["b"][0].world is step.world
    assert moved["b"][1] is array

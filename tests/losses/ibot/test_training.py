"""The loss in one process: its network, optimiser groups, teacher, evaluation and export."""

import contextlib
import copy
import dataclasses
import json
import math

import numpy as np
import pytest
import torch
from PIL import Image
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoImageProcessor, AutoModel, Dinov2Config, Dinov2Model

from harness.config.check import check
from harness.distributed.device import Simulation, simulating
from harness.distributed.world import World
from harness.engine.loss import Step
from harness.engine.metrics import MetricAccumulator
from harness.errors import UserError
from harness.intervals import share_95
from harness.losses.ibot import classifiers
from harness.losses.ibot.hyperparameters import ProbeConfig
from harness.losses.ibot.monitors import collapse_warnings
from harness.models.vision.backbone import Backbone
from harness.models.vision.blocks import kept_rows
from harness.run.build import prepare_data
from harness.run.config import Config
from tests.support.scenarios import settings_of
from tests.support.vision import SMALL, Operators, steps, trainer_of


def a_step(number):
    return Step(number, 10, 0, 0, True, World())


@pytest.mark.parametrize("swiglu", [False, True])
def test_the_backbone_computes_what_transformers_does(swiglu):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    model = Dinov2Model(Dinov2Config(**sizes, use_swiglu_ffn=swiglu))
    for weight in model.parameters():
        weight.data.normal_(std=0.3)
    large, small, masks = torch.randn(2, 3, 16, 16), torch.randn(3, 3, 8, 8), torch.rand(2, 16) < 0.4
    theirs = torch.cat([model(large, masks)[0].flatten(0, 1), model(small)[0].flatten(0, 1)])
    backbone, wanted = Backbone(model), torch.randperm(len(theirs))[:30]
    assert_close(backbone([large, small], wanted, masks), theirs[wanted])
    assert_close(backbone.last_blocks(small, 4)[1], model(small)[0][:, 1:])
    assert backbone.state_dict().keys() == model.state_dict().keys()


@pytest.mark.parametrize("share", [0.6, 0.2, 0.0])
def test_stochastic_depth_skips_rows_with_the_results_of_multiplying_by_zero(share):
    torch.manual_seed(0)
    model = Dinov2Model(Dinov2Config(hidden_size=16, num_hidden_layers=3, num_attention_heads=2, patch_size=4))
    stacks, shapes = [torch.randn(2, 3, 16, 16), torch.randn(3, 3, 8, 8)], ((2, 17), (3, 5))
    kept, wanted = np.random.default_rng(0).random((3, 2, 5)) < share, torch.randperm(49)[:20]

    def multiplied(crops, scales):
        tokens = model.embeddings(crops)
        for layer, (first, second) in zip(model.encoder.layer, scales[..., None, None], strict=True):
            tokens = tokens + first * layer.layer_scale1(layer.attention(layer.norm1(tokens))[0])
            tokens = tokens + second * layer.layer_scale2(layer.mlp(layer.norm2(tokens)))
        return model.layernorm(tokens).flatten(0, 1)

    def flops(rows):
        with FlopCounterMode(display=False) as counter:
            Backbone(model)(stacks, wanted, None, rows)
        return counter.get_total_flops()

    rows = kept_rows(kept, 1.5, shapes, wanted.numpy())
    theirs = torch.cat(list(map(multiplied, stacks, (1.5 * torch.from_numpy(kept)).split([2, 3], dim=2))))[wanted]
    ours, upstream = Backbone(model)(stacks, wanted, None, rows), torch.randn(20, 16)
    assert_close(ours, theirs)
    weights = [weight for name, weight in model.named_parameters() if "mask_token" not in name]
    assert_close(*(torch.autograd.grad(each, weights, upstream) for each in (ours, theirs)), rtol=1e-4, atol=1e-3)
    assert flops(rows) < 0.9 * flops(None)


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_the_operators_of_a_step_on_cuda(precision):
    chosen = ["loss.head.prototypes=77", "loss.stochastic_depth=0.3", "loader.micro_batch_size=3", "loader.prefetch=0"]
    trainer = trainer_of(f"train.precision={precision}", *chosen)
    with simulating(Simulation.CUDA), Operators() as seen:
        steps(trainer, 1, 1)
    products = {
        (any(77 in factor.shape for factor in args[-2:]), result.dtype, mode == "tf32")
        for name, args, result, mode in seen.calls
        if name in ("mm", "addmm", "addmm_")
    }
    of_prototypes = {(dtype, is_tf32) for has_prototypes, dtype, is_tf32 in products if has_prototypes}
    assert of_prototypes == {(torch.float32, precision == "bf16")}
    assert not any(is_tf32 for has_prototypes, _, is_tf32 in products if not has_prototypes)
    assert not {name for name, *_ in seen.calls} & {"special_entr", "index_copy_", "take"}
    assert {args[0].dtype for name, args, *_ in seen.calls if name.startswith("index_add")} == {torch.float32}


@pytest.mark.parametrize("layout", ["whole", "accumulated", "empty"])
def test_a_step_never_waits_for_the_device_and_copies_each_crop_once(layout, monkeypatch):
    """The meta device holds no values, so reading one on the host fails."""
    trainer = trainer_of("loss.stochastic_depth=0.3", f"loader.micro_batch_size={6 if layout == 'whole' else 2}")
    (share,) = trainer.training.loader.iterate(trainer.training.plan.steps(1))
    world = World(device=torch.device("meta"))
    trainer.loss.to(world.device)
    if layout == "empty":  # while a peer has images and masks
        share = dataclasses.replace(share, batches=[])
        monkeypatch.setattr(world, "gather", lambda own: [own, ([0, 1], True, False)])
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    with Operators() as seen:
        trainer.accumulate(Step(1, 10, 0, 0, True, world), share, MetricAccumulator())
    crossing = [
        (name, argument)
        for name, args, result, _ in seen.calls
        for argument in tree_leaves(args)
        if getattr(result, "is_meta", False)
        and isinstance(argument, torch.Tensor)
        and argument.is_cpu
        and argument.ndim
    ]
    assert {name for name, _ in crossing} == {"non_blocking_copy"}
    pixels = sum(batch.global_crops.numel() + batch.local_crops.numel() for batch in share.batches)
    assert sum(copied.numel() for _, copied in crossing if copied.ndim >= 4) == pixels


def test_it_can_be_built_without_values():
    config = check(Config, settings_of(*SMALL))
    context = prepare_data(config, World())
    with FakeTensorMode() as mode, simulating(Simulation.CPU):
        assert all(mode.is_our_fake(weight) for weight in config.loss.build(context).parameters())


def test_rates_and_decay_by_layer():
    loss = trainer_of("loss.layer_decay=0.5", "loss.freeze_last_layer=3", "loss.head.separate=true").loss
    groups = {id(weight): group for group in loss.parameter_groups() for weight in group.parameters}
    assert groups.keys() == set(map(id, loss.trainable())) == set(map(id, loss.student.parameters()))
    wanted = {  # the rate in steps 3 and 4, and the decay
        "backbone.embeddings.patch_embeddings.projection.weight": (0.025, 0.025, 1),
        "backbone.embeddings.mask_token": (0.125, 0.125, 1),
        "backbone.encoder.layer.0.mlp.fc1.weight": (0.25, 0.25, 1),
        "backbone.encoder.layer.1.layer_scale1.lambda1": (0.5, 0.5, 0),
        "backbone.layernorm.weight": (1, 1, 0),
        "cls_head.fc3.bias": (1, 1, 0),
        "cls_head.direction": (0, 1, 1),
        "patch_head.gain": (0, 1, 1),
    }
    for name, factors in wanted.items():
        group = groups[id(loss.student.get_parameter(name))]
        assert (group.lr_scale(a_step(3)), group.lr_scale(a_step(4)), group.decay_scale(a_step(4))) == factors, name
    assert len(loss.clipping_groups()) == 3


def test_heads_warm_up_on_a_frozen_backbone_and_the_teacher_follows():
    trainer = trainer_of("loss.freeze_backbone=2", "loss.teacher.momentum=0.5", "loss.teacher.final_momentum=0.5")
    loss = trainer.loss
    start = copy.deepcopy(loss.state_dict())
    steps(trainer, 1, 2)
    warm = copy.deepcopy(loss.state_dict())
    assert all(torch.equal(warm[name], start[name]) == ("backbone" in name) for name in start)
    steps(trainer, 3, 3)
    for name, weight in loss.teacher.named_parameters():
        assert not torch.equal(weight, warm[f"teacher.{name}"]), name
        assert_close(weight, (warm[f"teacher.{name}"] + loss.student.get_parameter(name)) / 2)


def test_the_state_dict_and_the_optimiser_are_all_that_a_resume_needs():
    first, second = (trainer_of("loss.targets=centering", "loss.stochastic_depth=0.2") for _ in range(2))
    steps(first, 1, 2)
    second.loss.load_state_dict(first.loss.state_dict())
    second.optimizer.updaters[0].optimizer.load_state_dict(
        copy.deepcopy(first.optimizer.updaters[0].optimizer.state_dict())
    )
    first.evaluate(2)  # must leave no trace
    assert steps(first, 3, 4)[-1]["train/loss"] == steps(second, 3, 4)[-1]["train/loss"]
    assert first.loss.state_dict()["patch_balancer.centre"].any()


def test_accumulation_keeps_nothing_of_the_size_rows_by_prototypes():
    trainer = trainer_of("loader.micro_batch_size=2")
    (share,) = trainer.training.loader.iterate(trainer.training.plan.steps(1))
    with torch.no_grad():
        lessons = [ready.inputs for ready in trainer.loss.prepare(share.batches, a_step(1))]
    targets = [each for inputs in lessons for each in (inputs.cls_targets, inputs.patch_targets)]
    assert {each.features.shape[1] for each in targets} == {64}
    assert len({each.prototypes.data_ptr() for each in targets}) == 1


def test_the_export_is_what_save_pretrained_writes(tmp_path):
    loss = trainer_of("model=vit_mini", "model.vit.swiglu=true").loss
    loss.export(loss.state_dict(), tmp_path / "ours")
    model = Dinov2Model(loss.teacher.backbone.config)
    model.load_state_dict(loss.teacher.backbone.state_dict())
    model.save_pretrained(tmp_path / "theirs")
    ours, theirs = (
        (tmp_path / side / "config.json", tmp_path / side / "model.safetensors") for side in ("ours", "theirs")
    )
    assert json.loads(ours[0].read_text()) == json.loads(theirs[0].read_text()) | {"torch_dtype": "float32"}
    assert ours[1].read_bytes() == theirs[1].read_bytes()


def test_bfloat16_stays_near_float32():
    exact, rounded = (steps(trainer_of(f"train.precision={kind}"), 1, 1)[0] for kind in ("fp32", "bf16"))
    assert exact["train/loss"] != rounded["train/loss"] == pytest.approx(exact["train/loss"], rel=0.02)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("loader.batch_size=1", "KoLeo needs two images"),
        ("loader=tokens loader.batch_size=null", "Use loader=examples"),
        ("collator.global_size=30", "collator.global_size=32"),
    ],
)
def test_what_cannot_work_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        trainer_of(*overrides.split())


@pytest.mark.parametrize(
    ("overrides", "hint"),
    [
        ("loss=ibot collator=padded", "collator=multicrop"),
        ("loss=ibot data=text", "data=images"),
        ("loss=dflash collator=multicrop", "collator=packed"),
        ("loss=dflash data=images", "data=text"),
    ],
)
def test_text_and_images_do_not_mix(overrides, hint):
    with pytest.raises(UserError, match=hint):
        prepare_data(check(Config, settings_of(*overrides.split())), World())


def test_the_export_is_the_teacher_with_the_view_that_evaluation_uses(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(2, 5, 7, 3), dtype=np.uint8)
    photos = [Image.fromarray(pixels).resize((90, 61), Image.Resampling.BICUBIC) for pixels in noise]
    for number, photo in enumerate(photos):
        photo.save(tmp_path / f"{number}.png")
    view = ["collator.eval_crop=0.8", "collator.mean=[0.3]"]
    trainer = trainer_of(f"data.path='{tmp_path}'", "data.eval_fraction=0", *view)
    steps(trainer, 1, 3)
    loss, loader = trainer.loss, trainer.training.loader
    loss.export(loss.state_dict(), export := tmp_path / ".export")

    _, crops = loader.collator.eval_crops([loader.dataset[0], loader.dataset[1]])
    served = AutoImageProcessor.from_pretrained(export)(photos, return_tensors="pt").pixel_values
    assert_close(served, crops, atol=0.02, rtol=0)  # one level of 255
    cls = loss.teacher.backbone.last_blocks(crops, 1)[0][:, 0]
    assert_close(AutoModel.from_pretrained(export)(crops).pooler_output, cls)

    continued = trainer_of(f"model.name='{export}'")
    assert_close(continued.loss.student.backbone.state_dict(), loss.teacher.backbone.state_dict())
    assert continued.training.loader.collator.geometry.mean == [0.3] * 3


def test_a_collapsed_teacher_is_reported_in_words():
    trainer = trainer_of()
    healthy = trainer.evaluate(5)
    assert (healthy.alerts, list(healthy.pictures), list(trainer.evaluate(0).pictures)) == (
        [],
        ["patch_pca"],
        ["patch_pca", "crops"],
    )
    norm = trainer.loss.teacher.backbone.layernorm
    norm.weight.data.zero_()
    norm.bias.data.fill_(1)
    collapsed = trainer.evaluate(5)
    assert collapsed.numbers["cls_entropy"] == pytest.approx(math.log(256), rel=1e-4)
    assert [alert.partition("\n")[0] for alert in collapsed.alerts] == [
        "Collapse: the CLS targets are uniform",
        "Collapse: the patch targets are uniform",
        "Collapse: all images have nearly the same features",
    ]


@pytest.mark.parametrize(("entropy", "usage", "words"), [(0.0, 0.01, "one prototype"), (2.0, 2.01, "ignore the image")])
def test_the_collapses_that_centering_allows_are_named(entropy, usage, words):
    numbers = {"cls_entropy": entropy, "cls_usage_entropy": usage, "patch_entropy": 2, "patch_usage_entropy": 5}
    (warning,) = collapse_warnings(numbers | {"effective_rank": 9}, prototypes={"cls": 256, "patch": 256}, images=100)
    assert words in warning


def test_the_interval_of_an_accuracy_is_wilsons():
    assert share_95(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert share_95(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


def test_near_neighbours_outvote_more_numerous_far_ones():
    angles = torch.tensor([0.1, 0.3, -0.3, 1.0, 1.1, 1.2, 0.0])
    points = torch.stack([angles.cos(), angles.sin()], dim=1) * torch.arange(1, 8)[:, None]
    bank = classifiers.Labelled(points[:6], torch.tensor([0, 1, 1, 2, 2, 2]))
    for label, hits in enumerate([[1, 0, 0], [0, 1, 1], [0, 0, 0]]):
        query = classifiers.Labelled(points[6:], torch.tensor([label]))
        assert classifiers.knn_hits(bank, query, 3, [1, 3, 200], 0.07).tolist() == hits


def test_the_probe_is_chosen_on_the_bank_and_scored_on_the_queries():
    torch.manual_seed(0)
    labels, features = torch.arange(400) % 3, torch.randn(400, 3, 4)
    features[:, -1, :3] += 8 * torch.eye(3)[labels]  # only the mean patch token knows the class
    bank, config = classifiers.Labelled(features[:300], labels[:300]), ProbeConfig(steps=60, batch_size=32, views=0)

    def probe(query_labels):
        queries = classifiers.Labelled(features[300:], query_labels)
        return classifiers.linear_probe(bank, [], queries, 3, config, np.random.default_rng(0))

    (accuracy, table), (mislabelled, same_table) = probe(labels[300:]), probe((labels[300:] + 1) % 3)
    assert accuracy > 0.95 > 0.05 > mislabelled
    assert (len(table), table) == (4 * 13, same_table)
    assert [row["mean_patch"] for row in table if row["chosen"]] == [True]

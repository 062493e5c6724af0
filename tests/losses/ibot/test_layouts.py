"""The same answer on any layout, with real gloo processes. One launch per rank count serves every test."""

import numpy as np
import pytest
import torch
from PIL import Image

from harness.data.images.arrays import patterns
from tests.support.scenarios import settings_of, train_all

SMALL = [
    "loss=ibot",
    "loss.head={prototypes:48,hidden:32,bottleneck:16}",
    "loss.monitor_images=6",
    "loss.probe.steps=5",
    "collator.local_crops=2",
    "data.eval_fraction=0.5",
    "data.eval_max_examples=4",
    "loader.batch_size=5",
]
VARIANTS = {
    "sinkhorn": [],
    "centering": [
        "loss.targets=centering",
        "loss.head.separate=true",
        "loss.stochastic_depth=0.3",
        "loss.activation_checkpointing=true",
    ],
    "dinov3": [
        "model=vit_mini",
        "model.vit={width:32,depth:2,heads:2,rope:true,registers:2}",
        "loss.head={weight_norm:false,separate:true,patch_prototypes:20}",
        "loss.rope={shift:0.2,jitter:1.5}",
        "loss.gram={weight:2,start:1,ramp:2,refresh_every:3}",
        *("collator.frozen_size=48", "loss.koleo_group_size=2", "loss.stochastic_depth=0.3"),
    ],
    "features": [
        "model=vit_mini",
        "model.vit={width:16,depth:2,heads:2,rope:true}",
        "loss.distill.teacher='builtin:tiny'",
        "loss.gram={weight:1,model:'builtin:tiny'}",
    ],
}
# name: overrides. Steps hold 5, 5 and 1 images, so the last leaves all ranks but one empty.
LAYOUTS = {
    "1": [],
    "1-by-2": ["loader.micro_batch_size=2", "loss.chunk_size=5"],
    "2": [],
    "2-by-2": ["loader.micro_batch_size=2"],  # only one of the two ranks accumulates
    "2-fsdp": ["parallel=fsdp"],
    "3": [],
    "3-fsdp-by-1": ["parallel=fsdp", "loader.micro_batch_size=1"],
}
FROZEN = [("sinkhorn", layout) for layout in list(LAYOUTS)[1:]] + [
    ("centering", "2-by-2"),
    ("centering", "3-fsdp-by-1"),
    *((variant, layout) for variant in ("dinov3", "features") for layout in ("2", "3-fsdp-by-1")),
]
FREE = [("sinkhorn", "1-by-2"), ("sinkhorn", "3"), ("sinkhorn", "2-fsdp"), ("centering", "2-by-2")]
FREE += [("dinov3", "2-fsdp"), ("features", "2-by-2")]
BROKEN = ["2-by-2", "3-fsdp-by-1"]


def save_images(folder, broken=()):
    for number, pixels in enumerate(patterns().pixels[:15]):
        path = folder / f"class{number % 2}" / f"{number:02}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
        if number in broken:
            path.write_bytes(b"no image")
    return f"data.path='{folder}'"


def scenarios(kind, variant, layouts, *overrides):
    chosen = [*SMALL, *VARIANTS[variant], *overrides]
    return {f"{kind}/{variant}/{layout}": settings_of(*chosen, *LAYOUTS[layout]) for layout in layouts}


def train_each(wanted, folder):
    histories = {}
    for ranks in (1, 2, 3):
        of_ranks = {name: settings for name, settings in wanted.items() if f"/{ranks}" in name}
        histories |= train_all(of_ranks, ranks, folder)
    return histories


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    frozen, wanted = [save_images(folder / "images"), "train.epochs=1", "optim.lr=0"], {}
    for variant, layout in [*FROZEN, *((variant, "1") for variant in VARIANTS)]:
        wanted |= scenarios("frozen", variant, [layout], *frozen)
    return train_each(wanted, folder)


@pytest.fixture(scope="module")
def long_runs(tmp_path_factory):
    folder, wanted = tmp_path_factory.mktemp("long-layouts"), {}
    whole, frozen = save_images(folder / "whole"), ["train.epochs=1", "optim.lr=0"]
    for variant, layout in [*FREE, *((variant, "1") for variant in VARIANTS)]:
        wanted |= scenarios("free", variant, [layout], whole, "train.steps=20", "optim.lr=3e-4")
    wanted["again/3"] = wanted["free/sinkhorn/3"]
    # In order, the steps are class0's first five (all broken), then one without 12 and 14, then one without 7.
    damaged = save_images(folder / "damaged", broken=(0, 2, 4, 6, 8, 12, 14, 7))
    skipping = [damaged, "data.skip_broken=true", "data.check_up_to=0", "data.eval_fraction=0", "loader.shuffle=false"]
    wanted |= scenarios("broken", "sinkhorn", ["1", *BROKEN], *skipping, *frozen)
    wanted |= scenarios("unmasked", "sinkhorn", ["1", "2-fsdp"], whole, "collator.masks.share=0.1", *frozen)
    return train_each(wanted, folder)


def distance(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


def results(numbers):
    return {name: value for name, value in numbers.items() if name.startswith(("train/", "eval/"))}


def column(run, name):
    return [numbers.get(name) for numbers in run.numbers[1:]]


def assert_same_steps(other, base, steps):
    for step in steps:
        assert other.numbers[step]["train/loss"] == pytest.approx(base.numbers[step]["train/loss"], rel=1e-5)
        assert distance(other.gradients[step - 1], base.gradients[step - 1]) < 1e-5


@pytest.mark.parametrize(("variant", "layout"), FROZEN)
def test_from_the_same_weights_loss_and_gradient_agree(runs, variant, layout):
    base, other = runs[f"frozen/{variant}/1"], runs[f"frozen/{variant}/{layout}"]
    assert column(other, "data/examples") == [5, 5, 1]
    assert column(other, "data/masked_patches") == column(base, "data/masked_patches")
    assert_same_steps(other, base, (1, 2, 3))


@pytest.mark.parametrize(("variant", "layout"), FROZEN)
def test_metrics_and_evaluation_agree(runs, variant, layout):
    base, other = runs[f"frozen/{variant}/1"], runs[f"frozen/{variant}/{layout}"]
    assert other.numbers[-1]["eval/knn_queries"] == 4
    assert "eval/linear_accuracy" in other.numbers[-1]
    for ours, theirs in zip(other.numbers, base.numbers, strict=True):
        assert results(ours) == pytest.approx(results(theirs), rel=1e-4, abs=1e-5)


def test_a_step_of_one_image_trains_without_koleo(runs):
    run = runs["frozen/sinkhorn/3"]
    assert [value is None for value in column(run, "train/koleo")] == [False, False, True]
    assert run.gradients[2].norm() > 0


@pytest.mark.parametrize(("variant", "layout"), FREE)
@pytest.mark.slow
def test_twenty_free_steps_agree(long_runs, variant, layout):
    base, other = long_runs[f"free/{variant}/1"], long_runs[f"free/{variant}/{layout}"]
    assert column(other, "train/loss") == pytest.approx(column(base, "train/loss"), rel=1e-3)
    assert distance(other.gradients[-1], base.gradients[-1]) < 1e-3
    assert distance(other.weights[-1], base.weights[-1]) < 1e-3 < distance(base.weights[-1], base.weights[0])
    teacher = [run.numbers[step]["eval/effective_rank"] for run, step in ((other, 20), (base, 20), (base, 0))]
    assert teacher[0] == pytest.approx(teacher[1], rel=1e-4) != teacher[2]


@pytest.mark.slow
def test_one_layout_repeats_bit_for_bit(long_runs):
    first, second = long_runs["free/sinkhorn/3"], long_runs["again/3"]
    assert list(map(results, first.numbers)) == list(map(results, second.numbers))
    assert torch.equal(first.weights[-1], second.weights[-1])


@pytest.mark.parametrize("layout", BROKEN)
@pytest.mark.slow
def test_images_that_break_during_training_are_skipped_and_counted(long_runs, layout):
    base, other = long_runs["broken/sinkhorn/1"], long_runs[f"broken/sinkhorn/{layout}"]
    assert column(other, "data/skipped") == [5, 2, 1]
    assert column(other, "train/empty_steps") == [1, 1, 1]
    assert not other.gradients[0].any()
    assert_same_steps(other, base, (2, 3))


@pytest.mark.slow
def test_a_step_in_which_one_rank_or_none_has_masks(long_runs):
    base, other = long_runs["unmasked/sinkhorn/1"], long_runs["unmasked/sinkhorn/2-fsdp"]
    assert np.sign(column(other, "train/ibot")).tolist() == [1, 1, 0]
    assert_same_steps(other, base, (1, 2, 3))

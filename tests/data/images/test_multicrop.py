import colorsys
import dataclasses

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image, ImageEnhance

from harness.config.check import check
from harness.config.compose import CONF
from harness.data.images import augment
from harness.data.images.crop_config import ModelInput, MultiCropConfig
from harness.data.images.multicrop import MultiCropCollator, block_mask, plan_masks
from harness.data.loader import Loader
from harness.data.loader_config import LoaderConfig
from harness.data.plan import PlannedStep
from harness.errors import UserError

DEFAULTS = OmegaConf.load(CONF / "collator" / "multicrop.yaml")
PLAIN = {"mirror": 0, "jitter": {"probability": 0}, "greyscale": 0, "blur": [0, 0, 0], "solarize": [0, 0, 0]}
WHOLE = {"global_area": [1, 1], "aspect": [1, 1], "mean": [0], "std": [1]}
COLOURS = np.random.default_rng(0).random((1, 3, 12, 12), np.float32)


def settings(**changes):
    return check(MultiCropConfig, OmegaConf.to_container(OmegaConf.merge(DEFAULTS, changes)))


def collator(side=32, **changes):
    config = settings(**changes)
    return MultiCropCollator(config, config.geometry(ModelInput(patch=8, side=side, channels=3)))


def crops_by_image(dataset, collator, ranks=1, micro=None, step=None, seed=0):
    config, found = LoaderConfig("examples", 7, None, micro, shuffle=True, prefetch=1), {}
    for rank in range(ranks):
        loader = Loader(dataset, collator, config, rank, ranks, seed=seed)
        (share,) = loader.iterate([step or PlannedStep(0, np.arange(7)[::-1], number=1)])
        for batch in share.batches:
            for position, index in enumerate(batch.loaded.tolist()):
                parts = (batch.global_crops, batch.local_crops, batch.masks)
                found[index] = torch.cat([part[:, position].flatten() for part in parts])
    return torch.stack([found[index] for index in sorted(found)])


def test_crops_and_masks_depend_on_neither_workers_nor_layout(load):
    dataset = load().train
    base = crops_by_image(dataset, collator(side=128, workers=1))
    assert torch.equal(crops_by_image(dataset, collator(side=128, workers=3)), base)
    torch.testing.assert_close(crops_by_image(dataset, collator(side=128), ranks=3, micro=2), base)


def test_crops_change_with_the_seed_and_the_epoch(load):
    dataset = load().train
    base, later = crops_by_image(dataset, collator()), PlannedStep(1, np.arange(7)[::-1], number=9)
    assert (crops_by_image(dataset, collator(), seed=1) != base).any(1).all()
    assert (crops_by_image(dataset, collator(), step=later) != base).any(1).all()


@pytest.mark.parametrize(
    ("change", "first", "second"),
    [
        ({}, lambda x: x, lambda x: x),
        ({"mirror": 1}, lambda x: x.flip(-1), lambda x: x.flip(-1)),
        ({"solarize": [0, 1, 0]}, lambda x: x, lambda x: torch.where(x >= 128 / 255, 1 - x, x)),
        ({"mean": [0.5], "std": [0.25]}, lambda x: 4 * x - 2, lambda x: 4 * x - 2),
    ],
)
def test_each_switch_does_its_own_change(load, change, first, second):
    example = load().train[0]
    image = torch.tensor(np.asarray(example.read(1))).permute(2, 0, 1) / 255
    crops = collator(**PLAIN | WHOLE | change)([example]).global_crops[:, 0]
    torch.testing.assert_close(crops, torch.stack([first(image), second(image)]))


def test_the_default_probabilities_hold():
    config, count = settings(jitter={"probability": 0}), 600
    for kind, untouched in enumerate([0.8, 0.8 * 0.1 * 0.8, 0.8 * 0.5]):
        crops = COLOURS.repeat(count, 0)
        augment.recolour(crops, augment.draw_uniforms(np.random.default_rng(kind), count), np.full(count, kind), config)
        assert (crops == COLOURS).all((1, 2, 3)).mean() == pytest.approx(untouched, abs=0.06)
        assert (np.ptp(crops, axis=1).max((1, 2)) < 1e-6).mean() == pytest.approx(0.2, abs=0.05)


@pytest.mark.parametrize(
    ("ours", "pillows"),
    [
        (augment.brighten, ImageEnhance.Brightness),
        (augment.add_contrast, ImageEnhance.Contrast),
        (augment.saturate, ImageEnhance.Color),
    ],
)
def test_jitter_agrees_with_pillow(ours, pillows):
    image = Image.fromarray((255 * COLOURS[0]).astype(np.uint8).transpose(1, 2, 0))
    changed = ours(augment.stack([image]), np.float32(0.3)).clip(0, 1)
    assert changed == pytest.approx(augment.stack([pillows(image).enhance(1.3)]), abs=2 / 255)


@pytest.mark.parametrize("turns", [-0.1, 0, 0.45])
def test_hue_turns_as_in_hsv(turns):
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in COLOURS[0].reshape(3, -1).T.tolist()]
    wanted = np.array([colorsys.hsv_to_rgb((hue + turns) % 1, *rest) for hue, *rest in hsv])
    assert pytest.approx(wanted, abs=1e-5) == augment.shift_hue(COLOURS, np.float32(turns))[0].reshape(3, -1).T


def test_blur_spreads_a_point_into_each_crops_own_gaussian():
    points = np.zeros((2, 1, 21, 21), np.float32)
    points[:, :, 10, 10] = 1
    sharp, soft = augment.blur(points, np.array([0.1, 2.0]))[:, 0]
    assert (sharp[10, 10], soft.sum(), np.count_nonzero(soft)) == pytest.approx((1, 1, 81))
    assert soft[12, 12] / soft[10, 10] == pytest.approx(np.exp(-1))


def test_boxes_keep_to_their_ranges_or_fall_back_to_the_centre():
    uniforms = augment.draw_uniforms(np.random.default_rng(0), 500)
    boxes = augment.random_boxes(np.tile([300, 200], (500, 1)), uniforms, [0.05, 0.32], [3 / 4, 4 / 3])
    width, height = (boxes[:, 2:] - boxes[:, :2]).T
    assert np.percentile(width * height / 60000, [0, 50, 100]) == pytest.approx([0.05, 0.185, 0.32], abs=0.015)
    assert np.percentile(width / height, [0, 50, 100]) == pytest.approx([3 / 4, 1, 4 / 3], abs=0.03)
    assert (boxes >= 0).all()
    assert (boxes[:, 2:] <= [300, 200]).all()
    strip = augment.random_boxes(np.array([[1000, 30]]), uniforms[:1], [0.32, 1], [3 / 4, 4 / 3])
    assert strip[0] == pytest.approx([480, 0, 520, 30])


def test_half_of_a_steps_crops_are_masked_with_one_ratio_from_each_bin():
    wanted = np.sort(plan_masks(settings().masks, images=20, patches=1000, rng=np.random.default_rng(0)), axis=None)
    assert not wanted[:20].any()
    assert ((wanted[20:] - 100) // 20).tolist() == list(range(20))


@pytest.mark.parametrize("grid", [1, 2, 4, 16])
def test_a_mask_has_exactly_the_patches_wanted(grid):
    rng = np.random.default_rng(0)
    assert all(block_mask(settings().masks, grid, n, rng).sum() == n for n in range(grid**2 + 1))


def test_masks_are_blocks_that_seldom_fall_short():
    config, rng = dataclasses.replace(settings().masks, top_up=False), np.random.default_rng(0)
    masks = np.stack([block_mask(config, 16, 64, rng) for _ in range(300)]).reshape(-1, 16, 16)
    assert 0 < (masks.sum((1, 2)) < 64).mean() < 0.15
    assert (masks[:, 1:] & masks[:, :-1]).sum() / masks.sum() > 0.6  # scattered patches would give 0.25


def test_sizes_follow_the_model_and_must_fit_its_patches():
    geometry = settings().geometry(ModelInput(patch=14, side=518, channels=3))
    assert (geometry.global_side, geometry.local_side, geometry.eval_short_side) == (224, 98, 256)
    assert settings().geometry(ModelInput(patch=16, side=224, channels=3)).local_side == 96
    with pytest.raises(UserError, match=r"Did you mean collator\.local_size=98"):
        settings(local_size=96).geometry(ModelInput(patch=14, side=518, channels=3))
    with pytest.raises(UserError, match=r"collator\.mean=.* does not fit a model of 1 channel"):
        settings(mean=[0.1, 0.2, 0.3]).geometry(ModelInput(patch=7, side=28, channels=1))

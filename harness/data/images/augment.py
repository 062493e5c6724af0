"""DINOv2's augmentations. Pillow cuts each crop; the rest works on a stack of crops, [crops, channels, side, side].

Every random choice is read from a row of uniform numbers that belongs to the crop, so a crop is the same in any stack.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.nn import functional

from harness.data.images.crop_config import Jitter, MultiCropConfig

Floats = NDArray[np.float32]

_TRIES = 10
_BLUR_RADIUS = 4
_LUMA = (0.299, 0.587, 0.114)
_PRIMARIES = np.array([0, 2, 4], np.float32)[:, None, None]  # the hues of red, green and blue, in sixths of a turn
_SIZES = {"area": _TRIES, "aspect": _TRIES, "corner": 2, "amount": 4, "order": 4}
_SINGLE = ("mirror", "jitter", "greyscale", "blur", "sigma", "solarize")
DICE = np.dtype([*((name, "f8", (size,)) for name, size in _SIZES.items()), *((name, "f8") for name in _SINGLE)])
FILTERS = {"bicubic": Image.Resampling.BICUBIC, "bilinear": Image.Resampling.BILINEAR}


def roll(rng: np.random.Generator, crops: int) -> NDArray[np.void]:
    return rng.random(crops * DICE.itemsize // 8).view(DICE)


def random_boxes(
    sizes: NDArray[np.int64], dice: NDArray[np.void], area: list[float], aspect: list[float]
) -> NDArray[np.float64]:
    """Left, top, right and bottom in images of these widths and heights: the first try that fits, or the centre."""
    areas = sizes.prod(1, keepdims=True) * (area[0] + dice["area"] * (area[1] - area[0]))
    aspects = aspect[0] * (aspect[1] / aspect[0]) ** dice["aspect"]
    tries = np.sqrt(np.stack([areas * aspects, areas / aspects], axis=2))  # [crops, tries, 2]
    fits = (tries <= sizes[:, None]).all(2)
    found = fits.any(1, keepdims=True)
    central = np.minimum(sizes, sizes[:, ::-1] * [aspect[1], 1 / aspect[0]])
    extent = np.where(found, tries[np.arange(len(sizes)), fits.argmax(1)], central)
    corner = (sizes - extent) * np.where(found, dice["corner"], 0.5)
    return np.concatenate([corner, np.minimum(corner + extent, sizes)], axis=1)


def random_crops(
    images: Sequence[Image.Image], dice: NDArray[np.void], side: int, area: list[float], config: MultiCropConfig
) -> Floats:
    """One crop of each image, mirrored or not."""
    boxes = random_boxes(np.array([image.size for image in images]), dice, area, config.aspect).tolist()
    resample = FILTERS[config.interpolation]
    crops = stack([image.resize((side, side), resample, box) for image, box in zip(images, boxes, strict=True)])
    mirrored = dice["mirror"] < config.mirror
    crops[mirrored] = crops[mirrored, :, :, ::-1]
    return crops


def centre_crop(image: Image.Image, short_side: int, side: int, config: MultiCropConfig) -> Image.Image:
    """The view for evaluation, as the exported image processor makes it, but resizing only what is kept."""
    resized = [int(short_side * length / min(image.size)) for length in image.size]
    corner, scale = (np.array(resized) - side) // 2, np.divide(image.size, resized)
    (left, top), (right, bottom) = corner * scale, np.minimum((corner + side) * scale, image.size)
    return image.resize((side, side), FILTERS[config.interpolation], (left, top, right, bottom))


def stack(crops: Sequence[Image.Image]) -> Floats:
    """From 0 to 1."""
    pixels = np.frombuffer(b"".join(crop.tobytes() for crop in crops), np.uint8)
    planes = pixels.reshape(len(crops), crops[0].height, crops[0].width, -1).transpose(0, 3, 1, 2)
    return np.divide(planes, 255, dtype=np.float32, order="C")


def recolour(crops: Floats, dice: NDArray[np.void], kinds: NDArray[np.int64], config: MultiCropConfig) -> None:
    """In place. A crop's kind is 0 or 1 for the global crops, and 2 for a local one."""
    _jitter(crops, dice, config.jitter)
    if crops.shape[1] == 3:
        grey = dice["greyscale"] < config.greyscale
        crops[grey] = _luma(crops[grey])
    if (blurred := dice["blur"] < np.take(config.blur, kinds)).any():
        low, high = config.blur_sigma
        crops[blurred] = blur(crops[blurred], low + dice["sigma"][blurred] * (high - low))
    if (solarized := dice["solarize"] < np.take(config.solarize, kinds)).any():
        crops[solarized] = np.minimum(crops[solarized], 1 - crops[solarized])


def _jitter(crops: Floats, dice: NDArray[np.void], config: Jitter) -> None:
    changes = [
        (brighten, config.brightness),
        (add_contrast, config.contrast),
        (saturate, config.saturation * (crops.shape[1] == 3)),
        (turn_hue, config.hue * (crops.shape[1] == 3)),
    ]
    chosen, amounts = dice["jitter"] < config.probability, (2 * dice["amount"] - 1).astype(np.float32)
    for turn in dice["order"].argsort(1).T:
        for number, (change, strength) in enumerate(changes):
            if strength and (rows := chosen & (turn == number)).any():
                crops[rows] = change(crops[rows], strength * amounts[rows, number, None, None, None]).clip(0, 1)


def brighten(crops: Floats, amount: Floats) -> Floats:
    return crops * (1 + amount)


def add_contrast(crops: Floats, amount: Floats) -> Floats:
    return crops * (1 + amount) - amount * _luma(crops).mean((2, 3), keepdims=True)


def saturate(crops: Floats, amount: Floats) -> Floats:
    return crops * (1 + amount) - amount * _luma(crops)


def turn_hue(crops: Floats, turns: Floats) -> Floats:
    """Through HSV, with the hue in sixths of a turn."""
    red, green, blue = np.split(crops, 3, axis=1)
    value = crops.max(1, keepdims=True)
    chroma = value - crops.min(1, keepdims=True)
    scaled = np.where(
        value == red, green - blue, np.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    )
    offset = scaled / np.maximum(chroma, 1e-12) + (6 * turns - _PRIMARIES)
    distance = np.abs(offset - 6 * np.rint(offset / 6))  # round the circle, to each channel's own hue
    return value - chroma * (distance - 1).clip(0, 1)


def blur(crops: Floats, sigmas: NDArray[np.float64]) -> Floats:
    count, channels, side, _ = crops.shape
    radius = min(_BLUR_RADIUS, side - 1)
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigmas[:, None]) ** 2)
    taps[taps < 1e-12] = 0  # subnormal numbers are slow
    kernels = torch.from_numpy((taps / taps.sum(1, keepdims=True)).repeat(channels, 0)).float()
    planes = functional.pad(torch.from_numpy(crops).view(1, -1, side, side), [radius] * 4, mode="reflect")
    for kernel in (kernels[:, None, None, :], kernels[:, None, :, None]):
        planes = functional.conv2d(planes, kernel, groups=count * channels)
    return planes.view(crops.shape).numpy()


def _luma(crops: Floats) -> Floats:
    if crops.shape[1] == 1:
        return crops
    return _LUMA[0] * crops[:, :1] + _LUMA[1] * crops[:, 1:2] + _LUMA[2] * crops[:, 2:]

"""DINOv2's augmentations. Pillow resizes each crop; the rest works on a stack, [crops, channels, side, side].

Each crop has its own row of uniform random numbers, so it comes out the same however crops are batched.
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
_PRIMARIES = np.array([0, 2, 4], np.float32)[:, None, None]  # the hues of red, green and blue, in units of 60°
_VECTORS = {"area": _TRIES, "aspect": _TRIES, "corner": 2, "amount": 4, "order": 4}
_SCALARS = ("mirror", "jitter", "greyscale", "blur", "sigma", "solarize")
UNIFORMS = np.dtype([*((name, "f8", (size,)) for name, size in _VECTORS.items()), *((name, "f8") for name in _SCALARS)])
FILTERS = {"bicubic": Image.Resampling.BICUBIC, "bilinear": Image.Resampling.BILINEAR}


def draw_uniforms(rng: np.random.Generator, crops: int) -> NDArray[np.void]:
    return rng.random(crops * UNIFORMS.itemsize // 8).view(UNIFORMS)


def random_boxes(
    sizes: NDArray[np.int64], uniforms: NDArray[np.void], area: list[float], aspect: list[float]
) -> NDArray[np.float64]:
    """(left, top, right, bottom) for each (width, height) in `sizes`: the first try that fits, else a centre crop."""
    areas = sizes.prod(1, keepdims=True) * (area[0] + uniforms["area"] * (area[1] - area[0]))
    aspects = aspect[0] * (aspect[1] / aspect[0]) ** uniforms["aspect"]
    tries = np.sqrt(np.stack([areas * aspects, areas / aspects], axis=2))  # [crops, tries, 2]
    fits = (tries <= sizes[:, None]).all(2)
    found = fits.any(1, keepdims=True)
    central = np.minimum(sizes, sizes[:, ::-1] * [aspect[1], 1 / aspect[0]])
    extent = np.where(found, tries[np.arange(len(sizes)), fits.argmax(1)], central)
    corner = (sizes - extent) * np.where(found, uniforms["corner"], 0.5)
    return np.concatenate([corner, np.minimum(corner + extent, sizes)], axis=1)


def random_crops(
    images: Sequence[Image.Image], uniforms: NDArray[np.void], side: int, area: list[float], config: MultiCropConfig
) -> Floats:
    """One random resized crop of each image, randomly mirrored."""
    boxes = random_boxes(np.array([image.size for image in images]), uniforms, area, config.aspect).tolist()
    resample = FILTERS[config.interpolation]
    crops = stack([image.resize((side, side), resample, box) for image, box in zip(images, boxes, strict=True)])
    mirrored = uniforms["mirror"] < config.mirror
    crops[mirrored] = crops[mirrored, :, :, ::-1]
    return crops


def centre_crop(image: Image.Image, short_side: int, side: int, config: MultiCropConfig) -> Image.Image:
    """The evaluation crop. It matches the exported image processor, but resizes only the region that is kept."""
    resized = [int(short_side * length / min(image.size)) for length in image.size]
    corner, scale = (np.array(resized) - side) // 2, np.divide(image.size, resized)
    (left, top), (right, bottom) = corner * scale, np.minimum((corner + side) * scale, image.size)
    return image.resize((side, side), FILTERS[config.interpolation], (left, top, right, bottom))


def stack(crops: Sequence[Image.Image]) -> Floats:
    """[crops, channels, side, side], with values from 0 to 1."""
    pixels = np.frombuffer(b"".join(crop.tobytes() for crop in crops), np.uint8)
    planes = pixels.reshape(len(crops), crops[0].height, crops[0].width, -1).transpose(0, 3, 1, 2)
    return np.divide(planes, 255, dtype=np.float32, order="C")


def recolour(crops: Floats, uniforms: NDArray[np.void], kinds: NDArray[np.int64], config: MultiCropConfig) -> None:
    """Colour jitter, greyscale, blur and solarise, in place. `kinds` is 0 or 1 for a global crop, 2 for a local."""
    _jitter(crops, uniforms, config.jitter)
    if crops.shape[1] == 3:
        grey = uniforms["greyscale"] < config.greyscale
        crops[grey] = _luma(crops[grey])
    if (blurred := uniforms["blur"] < np.take(config.blur, kinds)).any():
        low, high = config.blur_sigma
        crops[blurred] = blur(crops[blurred], low + uniforms["sigma"][blurred] * (high - low))
    if (solarized := uniforms["solarize"] < np.take(config.solarize, kinds)).any():
        crops[solarized] = np.minimum(crops[solarized], 1 - crops[solarized])


def _jitter(crops: Floats, uniforms: NDArray[np.void], config: Jitter) -> None:
    changes = [
        (brighten, config.brightness),
        (add_contrast, config.contrast),
        (saturate, config.saturation * (crops.shape[1] == 3)),
        (shift_hue, config.hue * (crops.shape[1] == 3)),
    ]
    chosen, amounts = uniforms["jitter"] < config.probability, (2 * uniforms["amount"] - 1).astype(np.float32)
    for nth_changes in uniforms["order"].argsort(1).T:
        for number, (change, strength) in enumerate(changes):
            if strength and (rows := chosen & (nth_changes == number)).any():
                crops[rows] = change(crops[rows], strength * amounts[rows, number, None, None, None]).clip(0, 1)


def brighten(crops: Floats, amount: Floats) -> Floats:
    return crops * (1 + amount)


def add_contrast(crops: Floats, amount: Floats) -> Floats:
    return crops * (1 + amount) - amount * _luma(crops).mean((2, 3), keepdims=True)


def saturate(crops: Floats, amount: Floats) -> Floats:
    return crops * (1 + amount) - amount * _luma(crops)


def shift_hue(crops: Floats, turns: Floats) -> Floats:
    """Rotate the hue in HSV space; `turns` of 1 is 360°. The hue is computed in units of 60°."""
    red, green, blue = np.split(crops, 3, axis=1)
    value = crops.max(1, keepdims=True)
    chroma = value - crops.min(1, keepdims=True)
    scaled = np.where(
        value == red, green - blue, np.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    )
    offset = scaled / np.maximum(chroma, 1e-12) + (6 * turns - _PRIMARIES)
    distance = np.abs(offset - 6 * np.rint(offset / 6))  # circular distance to each channel's hue
    return value - chroma * (distance - 1).clip(0, 1)


def blur(crops: Floats, sigmas: NDArray[np.float64]) -> Floats:
    count, channels, side, _ = crops.shape
    radius = min(_BLUR_RADIUS, side - 1)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigmas[:, None]) ** 2)
    weights[weights < 1e-12] = 0  # subnormal numbers are slow
    kernels = torch.from_numpy((weights / weights.sum(1, keepdims=True)).repeat(channels, 0)).float()
    planes = functional.pad(torch.from_numpy(crops).view(1, -1, side, side), [radius] * 4, mode="reflect")
    for kernel in (kernels[:, None, None, :], kernels[:, None, :, None]):
        planes = functional.conv2d(planes, kernel, groups=count * channels)
    return planes.view(crops.shape).numpy()


def _luma(crops: Floats) -> Floats:
    if crops.shape[1] == 1:
        return crops
    return _LUMA[0] * crops[:, :1] + _LUMA[1] * crops[:, 1:2] + _LUMA[2] * crops[:, 2:]

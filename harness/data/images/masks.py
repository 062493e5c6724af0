"""Block masks. Which crops are masked, and how much, is drawn once per step, independently of the ranks."""

import math

import numpy as np
from numpy.typing import NDArray

from harness.data.images.crop_config import Masks

_MAX_REJECTIONS = 10


def plan_masks(config: Masks, images: int, patches: int, rng: np.random.Generator) -> NDArray[np.int64]:
    """How many patches to mask in each global crop, [images, 2]. The ratios are stratified over `config.ratio`."""
    crops = 2 * images
    masked = math.floor(config.share * crops)
    low, high = config.ratio
    ratios = low + (high - low) * (np.arange(masked) + rng.random(masked)) / max(masked, 1)
    wanted = np.zeros(crops, np.int64)
    wanted[rng.permutation(crops)[:masked]] = np.floor(ratios * patches)
    return wanted.reshape(images, 2)


def block_mask(config: Masks, grid: int, wanted: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    """[grid x grid], with `wanted` patches masked, or fewer if blocks alone fall short and `top_up` is off."""
    mask = np.zeros((grid, grid), np.bool_)
    missing, rejections = wanted, 0
    while missing and rejections < _MAX_REJECTIONS:
        cap = min(missing, mask.size / 2)
        size, shape, down, across = rng.random(4).tolist()
        area, aspect = config.least_block + size * (cap - config.least_block), config.least_aspect ** (2 * shape - 1)
        height, width = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        rejections += 1
        if height < grid and width < grid:
            top, left = int(down * (grid - height + 1)), int(across * (grid - width + 1))
            block = mask[top : top + height, left : left + width]
            if 1 <= (new := block.size - int(np.count_nonzero(block))) <= cap:
                block[:] = True
                missing, rejections = missing - new, 0
    flat = mask.ravel()
    if missing and config.top_up:
        flat[rng.permutation(np.flatnonzero(~flat))[:missing]] = True
    return flat

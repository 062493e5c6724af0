"""`collator=multicrop`: two global crops of each image, some of them masked, and several local ones.

Which crops are masked, and how much, is drawn once per step, independently of the ranks.
"""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from harness.data.batch import Batch, Collator
from harness.data.examples import FILLER_INDEX
from harness.data.images import augment
from harness.data.images.crop_config import CropGeometry, Masks, MultiCropConfig
from harness.data.images.dataset import ImageExample
from harness.data.randomness import StepDraws

T = TypeVar("T")

_TASK_VALUES = 2**19  # pixel values per worker task: enough to amortise Python overhead, few enough for the CPU cache
_MAX_WORKERS = 8


@dataclass(frozen=True, kw_only=True)
class CropBatch(Batch):
    """Crops are normalised. A filler, or a batch whose images were all skipped, has 0 images."""

    loaded: Tensor  # [images]: `index` without fillers and skipped images
    global_crops: Tensor  # [2, images, channels, side, side]
    local_crops: Tensor  # [local crops, images, channels, side, side]
    masks: Tensor  # [2, images, patches]
    plain_crops: Tensor | None = None  # the global crops at `collator.frozen_size`, without changes of colour

    @property
    def for_frozen(self) -> Tensor:
        """What a frozen teacher reads."""
        return self.global_crops if self.plain_crops is None else self.plain_crops

    def counts(self) -> dict[str, int]:
        return {"masked_patches": int(self.masks.sum()), "skipped": len(self.index) - len(self.loaded)}


@dataclass(frozen=True)
class MultiCropCollator(Collator[ImageExample]):
    config: MultiCropConfig
    geometry: CropGeometry
    draws: StepDraws | None = None
    frozen_after: int | None = None  # the step after which a frozen teacher reads crops, if one does

    def for_step(self, draws: StepDraws) -> Self:
        return replace(self, draws=draws)

    def __call__(self, offered: Sequence[ImageExample]) -> CropBatch:
        index = [example.index for example in offered]
        if self.draws is None and index != [FILLER_INDEX]:  # called outside the loader: treat `offered` as the step
            return self.for_step(StepDraws(seed=0, epoch=0, training=True, indices=tuple(index)))(offered)
        geometry = self.geometry
        values = geometry.channels * (2 * geometry.global_side**2 + self.config.local_crops * geometry.local_side**2)
        loaded, *parts = zip(*self._in_workers(self._augmented, offered, values), strict=True)
        global_crops, local_crops, masks, *plain = (torch.from_numpy(np.concatenate(part, axis=1)) for part in parts)
        return CropBatch(
            index=torch.tensor(index),
            loaded=torch.from_numpy(np.concatenate(loaded)),
            global_crops=global_crops,
            local_crops=local_crops,
            masks=masks,
            plain_crops=plain[0] if plain else None,
        )

    def eval_crops(self, examples: Sequence[ImageExample]) -> tuple[Tensor, Tensor]:
        """For evaluation: which examples could be read, and one crop of each, [images, channels, side, side].

        It is the centre crop or, after `for_step`, a random global crop with mirroring but no colour changes.
        """
        geometry, config = self.geometry, self.config

        def view(group: Sequence[ImageExample]) -> tuple[list[bool], augment.Floats]:
            images, side = self._read(group), geometry.global_side
            if not images:
                crops = np.zeros((0, geometry.channels, side, side), np.float32)
            elif self.draws:
                rngs = (self.draws.of_example(index, "view") for index in images)
                uniforms = np.concatenate([augment.draw_uniforms(rng, 1) for rng in rngs])
                crops = augment.random_crops(list(images.values()), uniforms, side, config.global_area, config)
            else:
                short = geometry.eval_short_side
                crops = augment.stack([augment.centre_crop(image, short, side, config) for image in images.values()])
            return [example.index in images for example in group], self._normalised(crops)

        values = geometry.channels * geometry.global_side**2
        read, crops = zip(*self._in_workers(view, examples, values), strict=True)
        return torch.from_numpy(np.concatenate(read)), torch.from_numpy(np.concatenate(crops))

    def _augmented(self, examples: Sequence[ImageExample]) -> tuple[np.ndarray, ...]:
        config, geometry, images = self.config, self.geometry, self._read(examples)
        uniforms = np.empty((2 + config.local_crops, len(images)), augment.UNIFORMS)
        masks = np.zeros((2, len(images), geometry.grid**2), np.bool_)
        for column, index in enumerate(images):
            assert self.draws is not None
            rng = self.draws.of_example(index, "crops")
            uniforms[:, column] = augment.draw_uniforms(rng, len(uniforms))
            for crop, wanted in enumerate(self._patches_to_mask[index]):
                if wanted:
                    masks[crop, column] = block_mask(config.masks, geometry.grid, wanted, rng)
        sources = list(images.values())
        global_crops = self._crops(sources, uniforms[:2], [0, 1], geometry.global_side, config.global_area)
        local_kinds = [2] * config.local_crops
        local_crops = self._crops(sources, uniforms[2:], local_kinds, geometry.local_side, config.local_area)
        plain = []
        if config.frozen_size and self._feeds_frozen:
            plain = [self._crops(sources, uniforms[:2], None, config.frozen_size, config.global_area)]
        return np.array(list(images), np.int64), global_crops, local_crops, masks, *plain

    @property
    def _feeds_frozen(self) -> bool:
        number = self.draws.number if self.draws else 0
        return self.frozen_after is not None and not 0 < number <= self.frozen_after

    def _crops(
        self,
        images: list[Image.Image],
        uniforms: NDArray[np.void],
        kinds: list[int] | None,
        side: int,
        area: list[float],
    ) -> augment.Floats:
        """Without `kinds`, the colours stay as they are."""
        shape = (*uniforms.shape, self.geometry.channels, side, side)
        if not uniforms.size:
            return np.zeros(shape, np.float32)
        crops = augment.random_crops(images * len(uniforms), uniforms.ravel(), side, area, self.config)
        if kinds:
            augment.recolour(crops, uniforms.ravel(), np.repeat(kinds, len(images)), self.config)
        return self._normalised(crops).reshape(shape)

    def _normalised(self, crops: augment.Floats) -> augment.Floats:
        crops -= np.array(self.geometry.mean, np.float32)[:, None, None]
        crops /= np.array(self.geometry.std, np.float32)[:, None, None]
        return crops

    def _read(self, examples: Sequence[ImageExample]) -> dict[int, Image.Image]:
        config, geometry = self.config, self.geometry
        min_side = max(  # the size at which even the smallest crop needs no upsampling
            math.ceil(max(geometry.global_side, config.frozen_size or 0) / math.sqrt(config.global_area[0])),
            math.ceil(geometry.local_side / math.sqrt(config.local_area[0])),
            geometry.eval_short_side,
        )
        return {example.index: image for example in examples if (image := example.read(min_side)) is not None}

    @cached_property
    def _patches_to_mask(self) -> dict[int, list[int]]:
        assert self.draws is not None
        indices = self.draws.indices
        wanted = plan_masks(self.config.masks, len(indices), self.geometry.grid**2, self.draws.of_step("masks"))
        return dict(zip(indices, wanted.tolist(), strict=True))

    def _in_workers(
        self, work: Callable[[Sequence[ImageExample]], T], examples: Sequence[ImageExample], values_each: int
    ) -> Iterator[T]:
        """Threads suffice, as Pillow and NumPy release the GIL. The tasks do not depend on the number of threads."""
        size = max(1, _TASK_VALUES // values_each)
        tasks = [examples[start : start + size] for start in range(0, len(examples), size)]
        workers = min(self.config.workers or _cores_per_rank(), len(tasks))
        if workers == 1:
            yield from map(work, tasks)
            return
        with ThreadPoolExecutor(workers, thread_name_prefix="crops") as pool:
            yield from pool.map(work, tasks)


def _cores_per_rank() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1), _MAX_WORKERS)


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

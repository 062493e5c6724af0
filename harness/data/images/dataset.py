"""The image dataset. Its examples are decoded later, by the collator's workers."""

import logging
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from harness.data.examples import FILLER_INDEX, Splits
from harness.data.images.catalog import NONE, ImageCatalog
from harness.data.images.decode import BrokenImage, ImageDecoder
from harness.errors import UserError

log = logging.getLogger(__name__)

SKIP_HINT = "Fix or remove it, or set data.skip_broken=true to skip and count such images."


@dataclass(frozen=True)
class ImageExample:
    index: int
    catalog: ImageCatalog
    decoder: ImageDecoder

    def read(self, min_side: int) -> Image.Image | None:
        """None for a filler, and for a broken image under `data.skip_broken`."""
        if self.index == FILLER_INDEX:
            return None
        try:
            return self.catalog.read(self.index, self.decoder, min_side)
        except BrokenImage as problem:
            if not self.decoder.config.skip_broken:
                raise UserError(f"{problem}. {SKIP_HINT}") from problem
            log.warning("Skipped an image: %s.", problem)
            return None


@dataclass(frozen=True)
class ImageDataset:
    """A subset of a catalog."""

    catalog: ImageCatalog
    decoder: ImageDecoder
    indices: NDArray[np.int64]
    labels: NDArray[np.int64]  # per position: an index into `ImageSplits.classes`, or NONE

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.broadcast_to(np.int64(1), len(self))  # every image costs the same

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> ImageExample:
        return ImageExample(int(self.indices[position]), self.catalog, self.decoder)

    def filler(self) -> ImageExample:
        return ImageExample(FILLER_INDEX, self.catalog, self.decoder)

    def part(self, positions: NDArray[np.int64] | NDArray[np.bool_]) -> Self:
        return replace(self, indices=self.indices[positions], labels=self.labels[positions])

    def labelled(self) -> Self:
        return self.part(self.labels != NONE)


@dataclass(frozen=True)
class ImageSplits(Splits[ImageExample]):
    train: ImageDataset
    eval: ImageDataset
    bank: ImageDataset  # labelled training images: the k-NN database and the linear probe's training set
    queries: ImageDataset  # labelled held-out images; if this or the bank would be empty, both are
    classes: list[str]

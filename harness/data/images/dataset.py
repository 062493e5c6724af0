"""Images as the loader wants them. They are decoded later, by the collator's workers."""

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

SKIP_CURE = "Mend or remove it, or set data.skip_broken=true to skip and count such images."


@dataclass(frozen=True)
class ImageExample:
    index: int
    catalog: ImageCatalog
    decoder: ImageDecoder

    def read(self, least_side: int) -> Image.Image | None:
        """None for a filler, and for a broken image that the user asked to skip."""
        if self.index == FILLER_INDEX:
            return None
        try:
            return self.catalog.read(self.index, self.decoder, least_side)
        except BrokenImage as problem:
            if not self.decoder.config.skip_broken:
                raise UserError(f"{problem}. {SKIP_CURE}") from problem
            log.warning("Skipped an image: %s.", problem)
            return None


@dataclass(frozen=True)
class ImageDataset:
    """Some of a catalogue's images."""

    catalog: ImageCatalog
    decoder: ImageDecoder
    indices: NDArray[np.int64]
    labels: NDArray[np.int64]  # at each position: a place in `ImageSplits.classes`, or NONE

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.broadcast_to(np.int64(1), len(self))  # every image is cut into the same crops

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
    bank: ImageDataset  # labelled training images, which vote in k-NN and teach the linear probe
    queries: ImageDataset  # labelled held-out images; this and the bank are both empty if either would be
    classes: list[str]

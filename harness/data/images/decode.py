"""Decodes a file or an array to an 8-bit grey or RGB image, with EXIF orientation applied."""

import io
import os
import stat
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms

from harness.data.images.config import ImageConfig
from harness.data.images.metadata import upright, without_metadata

SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif")
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF")  # detected from the content, not the suffix
_WHITE_16 = 65535
_MAX_STRIPPED_BYTES = 1 << 30

NOTES = {
    "metadata": "The metadata or colour profile of {images} is faulty, and is ignored.",
    "bands": "There are more than three bands in {images}. Only three are trained on; a fourth that is marked as "
    "transparency, or is in an array, fades them into data.background. Save the three that you want.",
    "dark": "The values of {images} fill only a small part of 16 bits, so they come out nearly black. "
    "Set data.window to the sensor's range, as in 'data.window=[0,4095]' for 12 bits.",
}


class BrokenImage(Exception):
    """The message names the file and the problem."""


class FilePart(NamedTuple):
    path: str
    offset: int
    size: int

    def open(self) -> IO[bytes]:
        with Path(self.path).open("rb", buffering=0) as file:
            return io.BytesIO(os.pread(file.fileno(), self.size, self.offset))


@dataclass(frozen=True)
class ImageDecoder:
    config: ImageConfig
    channels: int

    def from_file(
        self, path: str, min_side: int, notes: set[str] | None = None, part: FilePart | None = None
    ) -> Image.Image:
        """A large JPEG is decoded at a fraction of its size, as long as both sides keep `min_side` pixels.

        `notes` gets the keys of `NOTES` that apply to the image. With `part`, `path` is only its name.
        """
        notes = set() if notes is None else notes
        try:
            # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles it if it is also rotated.
            with part.open() if part else _open(path) as content:
                try:
                    return self._decode(content, path, min_side, notes)
                except (BrokenImage, Image.DecompressionBombError):
                    raise
                except Exception:
                    content.seek(0)
                    for stripped in without_metadata(content.read(_MAX_STRIPPED_BYTES)):
                        with suppress(Exception):  # the first error is raised below
                            image = self._decode(io.BytesIO(stripped), path, min_side, notes)
                            notes.add("metadata")
                            return image
                    raise
        except BrokenImage:
            raise
        except Image.DecompressionBombError as error:
            raise BrokenImage(self._too_large(path)) from error
        except Image.UnidentifiedImageError as error:
            raise BrokenImage(f"{path} is not an image of a known format ({', '.join(_FORMATS)})") from error
        except Exception as error:  # Pillow's decoders share no base class
            raise BrokenImage(f"{path} cannot be read ({getattr(error, 'strerror', None) or error})") from error

    def _decode(self, content: IO[bytes], path: str, min_side: int, notes: set[str]) -> Image.Image:
        with Image.open(content, formats=_FORMATS) as file:
            if file.width * file.height > self.config.max_pixels:
                raise BrokenImage(self._too_large(f"{path}, of {file.width} x {file.height},"))
            is_16_bit = any(";16" in str(tile.args) for tile in file.tile)
            tags = getattr(file, "tag_v2", {})
            has_more_bands = tags.get(ExifTags.Base.SamplesPerPixel, 1) > 3 and file.mode != "CMYK"
            file.draft(None, (min_side, min_side))
            file.load()
            image = upright(file, notes)
            if has_more_bands:
                notes.add("bands")
                image = image if {1, 2} & set(tags.get(ExifTags.Base.ExtraSamples, ())) else image.convert("RGB")
            return self._to_8_bit(image, notes, is_16_bit=is_16_bit)

    def from_array(self, pixels: NDArray[np.uint8]) -> Image.Image:
        return self._to_8_bit(Image.fromarray(pixels), set(), is_16_bit=False)

    def to_bytes(self, values: NDArray[Any]) -> NDArray[np.uint8]:
        """Map values of more than 8 bits to uint8, using `data.window`."""
        black, white = self.config.window or (0, 1 if values.dtype.kind == "f" else _WHITE_16)
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise ValueError("some pixels are not finite")
        if self.config.window is None and not -0.01 * white <= values.min() <= values.max() <= 1.01 * white:
            raise ValueError(
                f"its values run from {values.min():g} to {values.max():g}, not from 0 to {white}: "
                "set 'data.window=[BLACK,WHITE]'"
            )
        scaled = (values.astype(np.float32) - black) * (255 / (white - black))
        return scaled.clip(0, 255).round().astype(np.uint8)

    def is_dark(self, values: NDArray[Any], white: int = _WHITE_16) -> bool:
        """Whether they use at most 14 of 16 bits, with no window to stretch them."""
        return self.config.window is None and values.dtype.kind in "iu" and bool(values.max() <= white // 4)

    def _to_8_bit(self, image: Image.Image, notes: set[str], *, is_16_bit: bool) -> Image.Image:
        if is_16_bit and image.mode == "RGB" and self.is_dark(np.asarray(image), white=255):
            notes.add("dark")
        if image.mode.startswith(("I", "F")):
            notes.update(["dark"] * self.is_dark(values := np.asarray(image)))
            image = Image.fromarray(self.to_bytes(values))
        elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
            try:
                cmyk, srgb = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
                image = ImageCms.profileToProfile(image, cmyk, srgb, outputMode="RGB") or image
            except (OSError, TypeError, ImageCms.PyCMSError):
                notes.add("metadata")
        elif is_16_bit and self.config.window and image.mode in ("RGB", "RGBA"):  # Pillow kept only the high bytes
            levels = self.to_bytes(np.arange(256) * 257).tolist()
            image = image.point(levels * 3 + list(range(256)) * (image.mode == "RGBA"))
        if image.has_transparency_data:
            background = Image.new("RGBA", image.size, (self.config.background,) * 3)
            image = Image.alpha_composite(background, image.convert("RGBA"))
        mode = "L" if self.channels == 1 else "RGB"
        return image if image.mode == mode else image.convert(mode)

    def _too_large(self, subject: str) -> str:
        return f"{subject} has more pixels than data.max_pixels={self.config.max_pixels}"


def _open(path: str) -> IO[bytes]:
    file = _as_spelled_on_disk(path)
    if not stat.S_ISREG(file.stat().st_mode):  # opening a pipe would block
        raise BrokenImage(f"{path} is not a regular file")
    return file.open("rb")


def _as_spelled_on_disk(path: str) -> Path:
    """macOS writes an accent as a character of its own, so a manifest and a copied folder may differ in that."""
    if path.isascii():
        return Path(path)
    spellings = map(Path, (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)))
    return next(filter(Path.exists, spellings), Path(path))

"""Decodes a file or an array to an 8-bit grey or RGB image, with EXIF orientation applied."""

import io
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageOps

from harness.data.images.config import ImageConfig

SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif")
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF")  # detected from the content, not the suffix
_WHITE_16 = 65535


class BrokenImage(Exception):
    """The message names the file and the problem."""


@dataclass(frozen=True)
class ImageDecoder:
    config: ImageConfig
    channels: int

    def from_file(self, path: str, min_side: int) -> Image.Image:
        """A large JPEG is decoded at a fraction of its size, as long as both sides keep `min_side` pixels."""
        try:
            if not stat.S_ISREG(Path(path).stat().st_mode):  # opening a pipe would block
                raise BrokenImage(f"{path} is not a regular file")
            # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles it if it is also rotated.
            with Path(path).open("rb") as content, Image.open(content, formats=_FORMATS) as file:
                if file.width * file.height > self.config.max_pixels:
                    raise BrokenImage(self._too_large(f"{path}, of {file.width} x {file.height},"))
                is_16_bit = any(";16" in str(tile.args) for tile in file.tile)
                file.draft(None, (min_side, min_side))
                return self._to_8_bit(ImageOps.exif_transpose(file), is_16_bit=is_16_bit)
        except BrokenImage:
            raise
        except Image.DecompressionBombError as error:
            raise BrokenImage(self._too_large(path)) from error
        except Image.UnidentifiedImageError as error:
            raise BrokenImage(f"{path} is not an image of a known format ({', '.join(_FORMATS)})") from error
        except Exception as error:  # Pillow's decoders share no base class
            raise BrokenImage(f"{path} cannot be read ({getattr(error, 'strerror', None) or error})") from error

    def from_array(self, pixels: NDArray[np.uint8]) -> Image.Image:
        return self._to_8_bit(Image.fromarray(pixels), is_16_bit=False)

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

    def _to_8_bit(self, image: Image.Image, *, is_16_bit: bool) -> Image.Image:
        if image.mode.startswith(("I", "F")):
            image = Image.fromarray(self.to_bytes(np.asarray(image)))
        elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
            cmyk, srgb = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, cmyk, srgb, outputMode="RGB") or image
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

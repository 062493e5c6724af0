"""The config class for image data. Its defaults are in conf/data/images.yaml."""

import glob
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import Interval

from harness.config.fields import Count, PositiveInt
from harness.config.targets import register
from harness.data.config import DataConfig
from harness.errors import UserError
from harness.io.paths import HUB_PREFIX, suggestion

_PILLOW_PIXEL_LIMIT = 178_956_970


@dataclass(frozen=True)
class ImageFields:
    """The user's names for a manifest's columns, or for the arrays of an NPZ file."""

    image: str | None
    label: str | None
    group: str | None


@register("images")
@dataclass(frozen=True)
class ImageConfig(DataConfig):
    fields: ImageFields
    max_examples: PositiveInt | None
    bank_max_examples: PositiveInt | None
    eval_loss_examples: Count | None
    sample: Literal["random", "first"]
    window: list[float] | None
    background: Annotated[int, Interval(ge=0, le=255)]
    max_pixels: Annotated[int, Interval(ge=1, le=_PILLOW_PIXEL_LIMIT)]
    check_up_to: Count | None

    choice = "images"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.window is not None and not (len(self.window) == 2 and self.window[0] < self.window[1]):
            raise UserError(f"data.window={self.window} must be black, then white, such as 'data.window=[0,4095]'.")
        about_files = {"encoding": self.encoding, "window": self.window}
        about_files |= {f"fields.{role}": name for role, name in vars(self.fields).items()}
        if self.path is None and (given := [key for key, value in about_files.items() if value is not None]):
            raise UserError(f"data.{given[0]} describes your own files. Set data.path too, or drop it.")

    def check_path(self, key: str, path: str) -> None:
        if not path.strip():
            raise UserError(f"{key} is empty. Name a folder, glob, manifest or array file, or set {key}=null.")
        if path.startswith(HUB_PREFIX):
            raise UserError(f"{key}={path}: images are not read from the hub. Save them in a folder, and name that.")
        location = expanded(path)
        try:
            if not location.exists() and not any(glob.iglob(str(location), recursive=True)):  # noqa: PTH207
                raise UserError(f"{key}={path} matches no file. {suggestion(location)}")
        except OSError as error:
            raise UserError(f"{key}={path} cannot be read: {error.strerror}. Check the path.") from error


def expanded(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on an unknown user)

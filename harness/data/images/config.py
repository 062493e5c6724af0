"""The config class for image data. Its defaults are in conf/data/images.yaml."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval

from harness.config.fields import Count, PositiveInt
from harness.config.targets import register
from harness.data.config import DataConfig
from harness.errors import UserError
from harness.io.paths import HUB_PREFIX, SHARD_SEPARATOR, expanded, suggestion

_PILLOW_PIXEL_LIMIT = 178_956_970
_SHARD = re.compile(r"\.(tar(\.(gz|zst|xz|bz2))?|tgz|parquet|arrow|feather)$", re.IGNORECASE)


@dataclass(frozen=True)
class ImageFields:
    """The user's names for the columns of a manifest or a table, the fields of a tar file, or the arrays of NPZ."""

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
            raise UserError(f"{key} is empty. Name a folder, glob, manifest, shards or array file, or set {key}=null.")
        if path.startswith(HUB_PREFIX):
            raise UserError(
                f"{key}={path}: images are not read from the hub. Fetch them with `hf download --repo-type dataset`, "
                "and name the files."
            )
        try:
            for location in map(expanded, shard_patterns(path)):
                if not location.exists() and not any(glob.iglob(str(location), recursive=True)):  # noqa: PTH207
                    missing = "matches no file" if location == expanded(path) else f"lacks {location}"
                    raise UserError(f"{key}={path} {missing}. {suggestion(location)}")
        except OSError as error:
            raise UserError(f"{key}={path} cannot be read: {error.strerror}. Check the path.") from error


def is_shard(name: str) -> bool:
    return bool(_SHARD.search(name))


def shard_patterns(path: str) -> Iterator[str]:
    """What WebDataset's `a-{000..146}.tar::b-{x,y}.tar` stands for. Any other path stands for itself."""
    if not is_shard(path) or os.path.exists(expanded(path)):  # noqa: PTH110 (it may be too long for a name)
        yield path
    elif SHARD_SEPARATOR in path:
        yield from (each for part in path.split(SHARD_SEPARATOR) for each in shard_patterns(part))
    elif braces := re.search(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}", path):
        first, last, words = braces.groups()
        if not words and int(first) > int(last):
            raise UserError(f"The range {braces[0]} of {path} is empty. Put the lower number first.")
        choices = words.split(",") if words else (str(n).zfill(len(first)) for n in range(int(first), int(last) + 1))
        for choice in choices:
            yield from shard_patterns(path[: braces.start()] + choice + path[braces.end() :])
    else:
        yield path

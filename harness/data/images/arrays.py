"""Images stored as one array: IDX (MNIST's format), NPZ, and the built-in patterns that need no download."""

import math
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.data.images.catalog import ArrayCatalog, Categorical
from harness.data.images.decode import NOTES, ImageDecoder
from harness.errors import UserError
from harness.io.files import READ_ERRORS, open_file

MAX_BYTES = 16 * 2**30  # every rank holds the whole array
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NPZ_NAMES = {
    "image": ("images", "x", "imgs", "image", "data", "arr_0"),
    "label": ("labels", "y", "label", "targets", "target", "arr_1"),
    "group": ("groups", "group"),
}
_READ_FAILURES = (*READ_ERRORS, ValueError, MemoryError, zipfile.BadZipFile)
_IMAGES_AT_ONCE = 256
_MAX_BANDS = 256


def read_idx(path: Path, decoder: ImageDecoder) -> ArrayCatalog:
    """The labels file has the same name, with `labels` for `images` and `idx1` for `idx3`."""
    labels_path = path.with_name(re.sub("idx[34]", "idx1", path.name.replace("images", "labels")))
    images, has_labels = _idx_array(path), labels_path != path and labels_path.is_file()
    return _arrays("idx", path, {"image": images, "label": _idx_array(labels_path) if has_labels else None}, decoder)


def read_npz(path: Path, decoder: ImageDecoder, *, for_eval: bool) -> ArrayCatalog:
    """If the file holds several splits, such as x_train and x_test, `for_eval` selects one."""
    try:
        if not zipfile.is_zipfile(path):
            raise ValueError("it is not a zip archive")
        with np.load(path, allow_pickle=False) as file:
            names = _npz_names(path, file.files, decoder, ("val", "test") if for_eval else ("train",))
            _check_size(path, sum(file.zip.getinfo(f"{name}.npy").file_size for name in names.values()))
            found = {role: file[name] for role, name in names.items()}
    except (*_READ_FAILURES, KeyError) as error:
        cause = "it holds Python objects, which are never loaded" if "allow_pickle" in str(error) else error
        raise UserError(f"{path} cannot be read ({cause}). Save plain arrays with numpy.savez.") from error
    return _arrays("npz", path, found, decoder)


def _npz_names(path: Path, names: list[str], decoder: ImageDecoder, splits: tuple[str, ...]) -> dict[str, str]:
    by_lower, found = {name.lower(): name for name in names}, {}
    forms = [*(form for split in splits for form in (f"{{}}_{split}", f"{split}_{{}}")), "{}"]
    for role, chosen in vars(decoder.config.fields).items():
        usual = (by_lower.get(form.format(stem)) for form in forms for stem in _NPZ_NAMES[role])
        name = chosen or next(filter(None, usual), None) or (names[0] if role == "image" and len(names) == 1 else None)
        if name in names:
            found[role] = name
        elif chosen or role == "image":
            raise UserError(f"{path} holds the arrays {', '.join(names)}. Name one of them in data.fields.{role}.")
    return found


def _idx_array(path: Path) -> NDArray[Any]:
    try:
        with open_file(path, text=False) as file:
            magic = file.read(4)
            if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES:
                raise UserError(
                    f"{path} is not image data. Name a folder or glob of images, a .csv manifest, "
                    "an .npz file, or an IDX file such as train-images-idx3-ubyte.gz."
                )
            dtype, shape = np.dtype(_IDX_TYPES[magic[2]]), np.frombuffer(file.read(4 * magic[3]), ">u4").tolist()
            _check_size(path, size := math.prod(shape) * dtype.itemsize)
            if len(content := file.read(size)) < size:
                raise EOFError(f"it ends after {len(content):,} of {size:,} bytes")
            return np.frombuffer(content, dtype).reshape(shape)
    except _READ_FAILURES as error:
        raise UserError(f"{path} cannot be read ({error}). Copy or download it again.") from error


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(f"{path} unpacks to more than the limit of {MAX_BYTES >> 30} GiB. Save its images as files.")


def _arrays(kind: str, path: Path, found: dict[str, Any], decoder: ImageDecoder) -> ArrayCatalog:
    images = _channels_last(path, found["image"], decoder.config.max_pixels)
    notes = ["bands"] * (images.shape[3:] > (3,))
    pixels = _as_bytes(path, images[..., :3] if images.shape[3:] > (4,) else images, decoder)
    notes += ["dark"] * (images.dtype.itemsize > 1 and decoder.is_dark(pixels, white=255))
    warnings = [NOTES[note].format(images=f"the images of {path}") for note in notes]
    labels, groups = (_categorical(path, role, found.get(role), len(pixels)) for role in ("label", "group"))
    return ArrayCatalog(format=kind, pixels=pixels, labels=labels, groups=groups, warnings=warnings)


def _channels_last(path: Path, images: NDArray[Any], max_pixels: int) -> NDArray[Any]:
    shape = images.shape
    if images.ndim == 4 and shape[3] > 4 and (shape[1] <= 4 or shape[1] < min(shape[2:])):
        images = images.transpose(0, 2, 3, 1)
    has_no_band_axis = images.ndim == 4 and images.shape[3] > max(4, min(*images.shape[1:3], _MAX_BANDS + 1) - 1)
    if images.dtype.kind not in "buif" or not images.size or images.ndim not in (3, 4) or has_no_band_axis:
        raise UserError(
            f"{path} holds {images.dtype} of shape {shape}, not images. "
            "They must be numbers of shape (images, height, width), with or without a short axis of channels."
        )
    if images.shape[1] * images.shape[2] > max_pixels:
        raise UserError(f"The images of {path} have more pixels than data.max_pixels={max_pixels}. Raise it.")
    return images[..., 0] if images.shape[3:] == (1,) else images


def _as_bytes(path: Path, images: NDArray[Any], decoder: ImageDecoder) -> NDArray[np.uint8]:
    if images.dtype == np.bool_:
        return images * np.uint8(255)
    if images.dtype == np.uint8:
        return images
    widened = images.dtype != np.uint16 and images.min() >= 0 and 1.01 < images.max() <= 255  # uint8 values, cast
    if widened and decoder.config.window is None:
        return images.round().astype(np.uint8)
    try:
        starts = range(0, len(images), _IMAGES_AT_ONCE)
        return np.concatenate([decoder.to_bytes(images[start : start + _IMAGES_AT_ONCE]) for start in starts])
    except ValueError as error:
        raise UserError(f"{path} cannot be read as images: {error}.") from error


def _categorical(path: Path, role: str, values: NDArray[Any] | None, count: int) -> Categorical:
    if values is None:
        return Categorical.absent(count)
    if values.shape not in ((count,), (count, 1)):
        raise UserError(f"{path} has {count:,} images, but {role}s of shape {values.shape}. Give each image one.")
    if values.dtype.kind in "iuf":  # NaN and -1 usually mean unlabelled
        return Categorical.of([f"{value:.17g}" if value == value != -1 else "" for value in values.ravel().tolist()])
    texts = [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values.flat]
    return Categorical.of(texts)


_COUNT, _SIDE = 3000, 32


def patterns() -> ArrayCatalog:
    """Colour is independent of the class, so k-NN on raw pixels does badly."""
    random = np.random.RandomState(0)  # unlike Generator's, its stream is the same in every release of numpy
    line = np.linspace(-0.5, 0.5, _SIDE)
    waves = 2 * np.pi * random.uniform(1.5, 3, (_COUNT, 1, 1))
    x = waves * (line[None, None, :] + random.uniform(-0.25, 0.25, (_COUNT, 1, 1)))
    y = waves * (line[None, :, None] + random.uniform(-0.25, 0.25, (_COUNT, 1, 1)))
    fields = {
        "checks": lambda x, y: 2 * np.sin(x) * np.sin(y),
        "columns": lambda x, y: np.sin(x),
        "diamonds": lambda x, y: np.cos(x) + np.cos(y),
        "dots": lambda x, y: np.cos(x) + np.cos(y) - 1.2,
        "rings": lambda x, y: np.sin(np.hypot(x, y)),
        "rows": lambda x, y: np.sin(y),
    }
    ink = np.empty((_COUNT, _SIDE, _SIDE, 1))
    for number, field in enumerate(fields.values()):
        rows = slice(number, None, len(fields))
        ink[rows, ..., 0] = (0.5 + 2 * field(x[rows], y[rows])).clip(0, 1)
    dark, light = (random.uniform(low, low + 110, (_COUNT, 1, 1, 3)) for low in (0, 145))
    labels = Categorical(np.arange(_COUNT) % len(fields), np.array(list(fields)))
    pixels = (dark + ink * (light - dark)).round().astype(np.uint8)
    return ArrayCatalog(format="builtin", pixels=pixels, labels=labels, groups=Categorical.absent(_COUNT))

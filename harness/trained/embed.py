"""Writes an image model's features, a batch at a time, so that memory does not grow with their number."""

import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.data.images.dataset import ImageDataset
from harness.data.images.load import load_all_images
from harness.data.images.multicrop import MultiCropCollator
from harness.data.prefetch import prefetched
from harness.distributed.tensors import autocast
from harness.errors import UserError
from harness.io.files import replacing
from harness.models.config import ModelConfig
from harness.models.source import ModelSource
from harness.models.vision.backbone import Backbone
from harness.models.vision.files import load_vit, model_input
from harness.trace import progress
from harness.trained.embed_spec import EmbeddingSpec
from harness.trained.export import choose_checkpoint, exported

_TEXTS_AT_ONCE = 4096


def embed_run(
    spec: EmbeddingSpec, tokens: str, batch_size: int, device: torch.device, dtype: torch.dtype
) -> tuple[tuple[int, ...], list[str]]:
    """Returns the shape of the features, and any warnings."""
    with exported(spec.record, choose_checkpoint(spec.record), []) as folder:
        source = ModelSource(ModelConfig(str(folder), None, trust_remote_code=False))
        collator = MultiCropCollator(spec.crops, spec.crops.geometry(model_input(source)))
        images, classes, warnings = load_all_images(spec.data, collator.geometry.channels)
        backbone = Backbone(load_vit(source)).to(device)
    shape = (collator.geometry.grid,) * 2 * (tokens == "patches") + (backbone.width,)
    read = np.zeros(len(images), np.bool_)
    try:
        # An array's header comes first and holds its length, which is known only once every image has been tried.
        with tempfile.TemporaryFile(dir=spec.output.parent) as features:
            for rows, readable, crops in _batches(images, collator, batch_size):
                read[rows] = readable.numpy()
                if len(crops):
                    with torch.no_grad(), autocast(device, dtype):
                        cls, patches = backbone.last_blocks(crops.to(device), 1)
                    chosen = cls if tokens == "cls" else patches.mean(1) if tokens == "mean" else patches
                    features.write(chosen.float().cpu().numpy().tobytes())
                progress("Embedding images", rows.stop, len(images))
            if not (kept := images.part(read)):
                raise UserError(f"None of the images of data.path={spec.data.path} can be read.")
            with replacing(spec.output) as file, zipfile.ZipFile(file, "w") as archive:
                features.seek(0)
                with _new_array(archive, "features", np.dtype(np.float32), (len(kept), *shape)) as array:
                    shutil.copyfileobj(features, array)
                _write_texts(archive, "names", kept.indices, kept.catalog.name)
                _write_texts(archive, "labels", kept.labels, [*classes, ""].__getitem__)
    except OSError as error:
        raise UserError(f"{spec.output} cannot be written: {error.strerror}. Name another place.") from error
    if skipped := len(images) - len(kept):
        warnings.append(f"Skipped {skipped:,} broken image(s).")
    return (len(kept), *shape), warnings


def _batches(images: ImageDataset, collator: MultiCropCollator, size: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """The next batch is decoded while this one is used."""

    def load(start: int) -> tuple[slice, Tensor, Tensor]:
        rows = range(start, min(start + size, len(images)))
        return slice(rows.start, rows.stop), *collator.eval_crops([images[position] for position in rows])

    return prefetched(load, range(0, len(images), size), ahead=1)


def _new_array(archive: zipfile.ZipFile, name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> IO[bytes]:
    file = archive.open(f"{name}.npy", "w", force_zip64=True)
    np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return file


def _write_texts(
    archive: zipfile.ZipFile, name: str, numbers: NDArray[np.int64], text_of: Callable[[int], str]
) -> None:
    dtype = np.dtype((np.str_, max(len(text_of(number)) for number in numbers) or 1))
    with _new_array(archive, name, dtype, numbers.shape) as file:
        for start in range(0, len(numbers), _TEXTS_AT_ONCE):
            file.write(np.array([*map(text_of, numbers[start : start + _TEXTS_AT_ONCE])], dtype).tobytes())

"""An on-disk cache for file listings, and the check that decodes a small dataset before training."""

import io
import os
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
from numpy.typing import NDArray

from harness.data.images.catalog import EncodedCatalog, pack_strings, unpack_strings
from harness.data.images.decode import NOTES, BrokenImage, ImageDecoder
from harness.io.cache import using_cache
from harness.io.digests import source_digest, value_digest
from harness.io.files import write_atomic
from harness.trace import progress

VERSION = 1
Index = dict[str, NDArray[Any]]


def cached(
    root: Path, key: Any, build: Callable[[], Index], is_current: Callable[[Index], bool] | None = None
) -> Index:
    """One process builds the index while the others that need it wait."""
    path = root / "images" / f"v{VERSION}-{value_digest([key, source_digest(Path(__file__).parent)])[:32]}.npz"

    def stored() -> Index | None:
        index = _read(path)
        return index if index and (is_current is None or is_current(index)) else None

    with using_cache("image index", root):
        if index := stored():
            return index
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock")):
            if index := stored():
                return index
            index, content = build(), io.BytesIO()
            np.savez(content, allow_pickle=False, **index)
            write_atomic(path, content.getvalue())
            return index


def _read(path: Path) -> Index | None:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            return dict(arrays)
    except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
        return None  # missing or damaged, so it is built again


_TASK = "Checking images"
_MAX_THREADS = 16


class FileChecks(NamedTuple):
    broken: dict[int, str]  # the error message, by index
    notes: dict[str, list[int]]  # the indices that each note applies to


def check_files(files: EncodedCatalog, indices: list[int], decoder: ImageDecoder) -> FileChecks:
    """Cached until one of the files changes."""
    config, names = decoder.config, list(map(files.name, indices))

    def check(index: int) -> tuple[str, set[str]]:
        try:
            files.read(index, decoder, 1, notes := set[str]())
        except BrokenImage as error:
            return str(error), set()
        return "", notes

    def build() -> Index:
        broken, noted = {}, {note: list[int]() for note in NOTES}
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
            for done, (index, (problem, notes)) in enumerate(
                zip(indices, pool.map(check, indices), strict=True), start=1
            ):
                progress(_TASK, done, len(names))
                if problem:
                    broken[index] = problem.replace("\0", "")
                for note in notes:
                    noted[note].append(index)
        found = {name: np.array(each, np.int64) for name, each in (noted | {"broken": list(broken)}).items()}
        return found | {"problems": pack_strings(broken.values())}

    key = ["check", indices, names, [_stamp(files.file(index)) for index in indices], config.max_pixels, config.window]
    index = cached(config.cache_root(), key, build)
    broken = dict(zip(index["broken"].tolist(), unpack_strings(index["problems"]), strict=True))
    return FileChecks(broken, {note: index[note].tolist() for note in NOTES if len(index[note])})


def _stamp(name: str) -> tuple[int, int] | None:
    try:
        status = os.stat(name)  # noqa: PTH116
    except OSError:
        return None  # the decoder will report the error
    return status.st_size, status.st_ctime_ns

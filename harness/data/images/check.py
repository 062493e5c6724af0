"""Decodes a small dataset before training, so that a broken file is reported at the start."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from harness.data.images.catalog import FileCatalog, pack_strings, unpack_strings
from harness.data.images.decode import BrokenImage, ImageDecoder
from harness.data.images.index import Index, cached
from harness.trace import progress

_TASK = "Checking images"
_MAX_THREADS = 16


def broken_files(files: FileCatalog, decoder: ImageDecoder) -> dict[int, str]:
    """The error message of each broken file, by index. Cached until one of the files changes."""
    config, names = decoder.config, [files.name(index) for index in range(len(files))]

    def problem(name: str) -> str:
        try:
            decoder.from_file(name, min_side=1)
        except BrokenImage as error:
            return str(error)
        return ""

    def build() -> Index:
        found = {}
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
            for index, text in enumerate(pool.map(problem, names)):
                progress(_TASK, index + 1, len(names))
                if text:
                    found[index] = text.replace("\0", "")
        return {"indices": np.array(list(found), np.int64), "problems": pack_strings(found.values())}

    key = ["check", names, list(map(_stamp, names)), config.max_pixels, config.window]
    index = cached(config.cache_root(), key, build)
    return dict(zip(index["indices"].tolist(), unpack_strings(index["problems"]), strict=True))


def _stamp(name: str) -> tuple[int, int] | None:
    try:
        status = os.stat(name)  # noqa: PTH116
    except OSError:
        return None  # the decoder will report the error
    return status.st_size, status.st_ctime_ns

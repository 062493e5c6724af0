"""An on-disk cache for file listings and the results of checking the files."""

import io
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from numpy.typing import NDArray

from harness.errors import UserError
from harness.io.digests import source_digest, value_digest
from harness.io.files import write_atomic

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

    try:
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
    except OSError as error:
        raise UserError(
            f"The image index in {root} cannot be used ({error}). Set data.cache_dir or HARNESS_CACHE to a "
            "folder that is writable and has room."
        ) from error


def _read(path: Path) -> Index | None:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            return dict(arrays)
    except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
        return None  # missing or damaged, so it is built again

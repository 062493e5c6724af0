"""Images in a folder or a glob. The first subfolder on the way to an image is its class."""

import glob
import itertools
import os
import time
from collections import Counter
from pathlib import Path

import numpy as np

from harness.data.images.catalog import Files, Tags, packed, unpacked
from harness.data.images.decode import SUFFIXES
from harness.data.images.index import Index, cached
from harness.errors import UserError
from harness.trace import progress

_TASK = "Listing images"
_LITTER = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing", "unlabeled"}
_UNREAD_IMAGES = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".dcm", ".dng", ".cr2", ".nef", ".arw", ".ppm", ".pgm")
_CLOCK_TICK = 0.02  # seconds; a folder this fresh could change again and keep its time stamp


def read_folder(root: Path, cache_root: Path) -> Files:
    """A restart looks only at the folders' time stamps, which change when a file is added, removed or renamed."""
    root = root.resolve()

    def build() -> Index:
        paths, stamps = _walk(root)
        return _describe(paths) | {"folders": packed(stamps), "stamps": np.array(list(stamps.values()))}

    def is_current(index: Index) -> bool:
        try:
            return [(root / name).stat().st_mtime_ns for name in unpacked(index["folders"])] == index["stamps"].tolist()
        except (FileNotFoundError, NotADirectoryError):
            return False

    return _files(root, cached(cache_root, ["folder", str(root)], build, is_current))


def read_glob(pattern: Path) -> Files:
    fixed = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), pattern.parts))
    paths = set()
    for match in map(Path, glob.iglob(str(pattern), recursive=True)):  # noqa: PTH207
        inside = [match / name for name in _walk(match)[0]] if match.is_dir() else [match]
        paths |= {path.relative_to(fixed).as_posix() for path in inside}
    return _files(fixed.resolve(), _describe([path for path in paths if not _is_litter(path)]))


def _is_litter(path: str) -> bool:
    return any(part.startswith(_LITTER) for part in path.split("/"))


def _walk(root: Path) -> tuple[list[str], dict[str, int]]:
    """Every file's path from `root`, and every folder's time stamp. Links are followed, but not in circles."""
    paths: list[str] = []
    stamps: dict[str, int] = {}
    pending: list[tuple[str, frozenset[tuple[int, int]]]] = [("", frozenset())]
    while pending:
        folder, above = pending.pop()
        try:
            status = (root / folder).stat()
            if (identity := (status.st_dev, status.st_ino)) in above:
                continue
            if 0 <= time.time() - status.st_mtime < _CLOCK_TICK:
                time.sleep(_CLOCK_TICK)
            stamps[folder] = status.st_mtime_ns
            with os.scandir(root / folder) as entries:
                for entry in entries:
                    if entry.name.startswith(_LITTER):
                        continue
                    if entry.is_dir():
                        pending.append((f"{folder}{entry.name}/", above | {identity}))
                    else:
                        paths.append(folder + entry.name)
        except OSError as error:
            raise UserError(f"{root / folder} cannot be listed: {error.strerror}. Mend it, or move it away.") from error
        progress(_TASK, len(stamps), len(stamps) + len(pending))
    progress(_TASK, len(stamps), len(stamps))
    return paths, stamps


def _describe(paths: list[str]) -> Index:
    images = sorted(path for path in paths if path.lower().endswith(SUFFIXES))
    labels = Tags.of([path.partition("/")[0] if "/" in path else "" for path in images])
    unread = Counter(Path(path).suffix.lower() for path in paths if path.lower().endswith(_UNREAD_IMAGES))
    warnings = [f"Ignored {n:,} {suffix} file(s). Convert them to JPEG or PNG." for suffix, n in sorted(unread.items())]
    if len(labels.names) and {name.lower() for name in labels.names} <= _SPLIT_NAMES:
        warnings.append(
            f"The subfolders {', '.join(labels.names)} look like splits, not classes, so they give no labels and "
            "are all trained on. To keep them apart, name one in data.path and another in data.eval_path."
        )
        labels = Tags.absent(len(images))
    return {
        "paths": packed(images),
        "labels": labels.numbers,
        "classes": labels.names,
        "warnings": np.array(warnings, np.str_),
    }


def _files(root: Path, index: Index) -> Files:
    labels, groups = Tags(index["labels"], index["classes"]), Tags.absent(len(index["labels"]))
    warnings = index["warnings"].tolist()
    return Files(format="folder", root=root, paths=index["paths"], labels=labels, groups=groups, warnings=warnings)

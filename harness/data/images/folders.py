"""Lists the images of a folder or a glob. An image's top-level subfolder is its class."""

import glob
import itertools
import os
import re
import time
from collections import Counter
from pathlib import Path

import numpy as np

from harness.data.images.catalog import Categorical, FileCatalog, pack_strings, unpack_strings
from harness.data.images.config import is_shard
from harness.data.images.decode import SUFFIXES
from harness.data.images.index import Index, cached
from harness.errors import UserError, listed, plural
from harness.trace import progress

_TASK = "Listing images"
_IGNORED_PREFIXES = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")
_SPLIT_NAMES = {
    *("train", "training", "trainval", "unlabeled"),
    *("val", "valid", "validation", "dev", "eval", "test", "testing"),
}
_UNSUPPORTED = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".dcm", ".dng", ".cr2", ".nef", ".arw", ".ppm", ".pgm")
_CLOCK_TICK = 0.02  # seconds; a folder modified this recently could change again and keep its mtime


def read_folder(root: Path, cache_root: Path) -> FileCatalog:
    """The listing is cached. A restart checks only folder mtimes, which change on any add, remove or rename."""
    root = root.resolve()

    def build() -> Index:
        paths, stamps = _walk(root)
        return _build_index(paths) | {"folders": pack_strings(stamps), "stamps": np.array(list(stamps.values()))}

    def is_current(index: Index) -> bool:
        try:
            mtimes = [(root / name).stat().st_mtime_ns for name in unpack_strings(index["folders"])]
            return mtimes == index["stamps"].tolist()
        except (FileNotFoundError, NotADirectoryError):
            return False

    return _files(root, cached(cache_root, ["folder", str(root)], build, is_current))


def read_glob(pattern: Path) -> FileCatalog:
    fixed = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), pattern.parts))
    paths = set()
    for match in map(Path, glob.iglob(str(pattern), recursive=True)):  # noqa: PTH207
        inside = [match / name for name in _walk(match)[0]] if match.is_dir() else [match]
        paths |= {path.relative_to(fixed).as_posix() for path in inside}
    return _files(fixed.resolve(), _build_index(list(paths)))


def _is_ignored(path: str) -> bool:
    return any(part.startswith(_IGNORED_PREFIXES) for part in path.split("/"))


def _walk(root: Path) -> tuple[list[str], dict[str, int]]:
    """Every file's path relative to `root`, and every folder's mtime. Follows symlinks, but skips cycles."""
    paths: list[str] = []
    stamps: dict[str, int] = {}
    pending: list[tuple[str, frozenset[tuple[int, int]]]] = [("", frozenset())]
    while pending:
        folder, ancestors = pending.pop()
        try:
            status = (root / folder).stat()
            if (identity := (status.st_dev, status.st_ino)) in ancestors:
                continue
            if 0 <= time.time() - status.st_mtime < _CLOCK_TICK:
                time.sleep(_CLOCK_TICK)
            stamps[folder] = status.st_mtime_ns
            with os.scandir(root / folder) as entries:
                for entry in entries:
                    if entry.is_dir() and not entry.name.startswith(_IGNORED_PREFIXES):
                        pending.append((f"{folder}{entry.name}/", ancestors | {identity}))
                    else:
                        paths.append(folder + entry.name)
        except OSError as error:
            raise UserError(f"{root / folder} cannot be listed: {error.strerror}. Fix it, or move it away.") from error
        progress(_TASK, len(stamps), len(stamps) + len(pending))
    progress(_TASK, len(stamps), len(stamps))
    return paths, stamps


def _build_index(paths: list[str]) -> Index:
    images = sorted(path for path in paths if path.lower().endswith(SUFFIXES) and not _is_ignored(path))
    labels = Categorical.of([path.partition("/")[0] if "/" in path else "" for path in images])
    unread = Counter(Path(path).suffix.lower() for path in paths if path.lower().endswith(_UNSUPPORTED))
    warnings = [f"Ignored {n:,} {suffix} file(s). Convert them to JPEG or PNG." for suffix, n in sorted(unread.items())]
    if others := sorted(path for path in set(paths).difference(images) if not path.lower().endswith(_UNSUPPORTED)):
        warnings.append(f"Passed over {plural(len(others), 'file')}, hidden or not named as images: {listed(others)}.")
    if images and (shards := sorted(filter(is_shard, others))):
        warnings.append(
            f"Only the {plural(len(images), 'loose image')} are read, and not the shards beside them. "
            f"To read those, name them with a glob that matches {shards[0]}."
        )
    if _are_splits(labels.names.tolist()):
        warnings.append(
            f"The subfolders {', '.join(labels.names)} look like splits, not classes, so they give no labels and "
            "are all trained on. To keep them apart, name one in data.path and another in data.eval_path."
        )
        labels = Categorical.absent(len(images))
    return {
        "paths": pack_strings(images),
        "labels": labels.codes,
        "classes": labels.names,
        "warnings": np.array(warnings, np.str_),
    }


def splits_in(files: list[Path]) -> list[str]:
    """The splits that are named in their paths, below the folder that they share."""
    shared = os.path.commonpath(files) if files else ""
    words = (_words(str(file.relative_to(shared))) for file in files)
    return sorted({"-".join(sorted(each & _SPLIT_NAMES)) for each in words} - {""})


def _are_splits(folders: list[str]) -> bool:
    """Such as train2017, or seg_train beside seg_test. But freight_train and steam_train are classes."""
    words = list(map(_words, folders))
    splits = [frozenset(each & _SPLIT_NAMES) for each in words]
    return bool(folders) and all(splits) and (words == splits or len(set(splits)) > 1)


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.lower()))


def _files(root: Path, index: Index) -> FileCatalog:
    labels, groups = Categorical(index["labels"], index["classes"]), Categorical.absent(len(index["labels"]))
    paths, warnings = index["paths"], index["warnings"].tolist()
    return FileCatalog(format="folder", root=root, keys=paths, labels=labels, groups=groups, warnings=warnings)

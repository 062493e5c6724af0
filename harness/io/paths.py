"""Finds the files that a path in the config names."""

import glob
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

from harness.errors import UserError, nearest

HUB_PREFIX = "hf:"
SHARD_SEPARATOR = "::"
_FILE_TYPES = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "text",
    ".md": "text",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
}
_COMPRESSED = (".gz", ".zst", ".zstd", ".xz", ".bz2")
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict|state)\.(md|txt|json)", re.IGNORECASE)


class HubName(NamedTuple):
    name: str
    config: str | None
    split: str

    @classmethod
    def parse(cls, key: str, path: str) -> Self:
        match = re.fullmatch(r"hf:(?://datasets/)?([\w./-]+)(?::([\w.-]+))?(?:@([\w.]+))?", path)
        if not match:
            raise UserError(f"{key}={path} does not name a hub data set. Write hf:NAME[:CONFIG][@SPLIT].")
        return cls(match[1], match[2], match[3] or "train")


def expanded(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on an unknown user)


def file_type_of(path: Path) -> str | None:
    name = Path(path.name.lower())
    return _FILE_TYPES.get((name.with_suffix("") if name.suffix in _COMPRESSED else name).suffix)


def find_files(key: str, pattern: str, *, any_suffix: bool) -> tuple[list[Path], dict[Path, str]]:
    """The files of a path, folder or glob, in the same order on every machine. Also those passed over, and why."""
    if not pattern.strip():
        raise UserError(f"{key} is empty. Name a file, folder or glob, or set {key}=null.")
    path = expanded(pattern)
    found, seen = dict[Path, str | None](), set[Path]()
    try:
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not matches:
            raise UserError(f"{key}={pattern} matches no file. {suggestion(path)}")
        for match in matches:  # a folder comes before its files, and decides which of them are read
            if match.is_dir() and match.resolve() not in seen:
                found |= _walk(match, seen, any_suffix=any_suffix)
            elif not match.is_dir():
                found.setdefault(match, None)
    except OSError as error:
        raise UserError(
            f"{key}={pattern} cannot be read: {error.strerror} ({error.filename}). Check the path."
        ) from error
    files = sorted(file for file, reason in found.items() if reason is None)
    if not files:
        raise UserError(
            f"{key}={pattern} holds no data file ({', '.join(_FILE_TYPES)}, compressed or not). "
            "For other names, set data.file_type."
        )
    for file in files:
        if file.is_symlink() and not file.exists():
            raise UserError(f"{file} is a link to {file.readlink()}, which does not exist. Fix or remove it.")
        if not file.is_file():
            raise UserError(f"{file} is not a regular file. Data is read more than once, so save it to disk.")
    return files, {file: reason for file, reason in found.items() if reason}


def _walk(folder: Path, seen: set[Path], *, any_suffix: bool) -> Iterator[tuple[Path, str | None]]:
    """Each file, with any reason to pass it over. Links are followed, but no folder is read twice."""
    seen.add(folder.resolve())
    listed = _saved_dataset_files(folder)
    yield from ((file, None) for file in listed or ())
    for entry in sorted(folder.iterdir(), key=lambda entry: (entry.is_symlink(), entry)):
        if entry.name.startswith((".", "~$", "__MACOSX")):
            yield entry, "hidden"
        elif entry.name == "dataset_dict.json" or (listed and entry.name in ("state.json", "dataset_info.json")):
            yield entry, ""  # read, though not as data
        elif _NOT_DATA.fullmatch(entry.name):
            yield entry, "not data"
        elif listed is not None:
            yield entry, None if entry in listed else "not in state.json"
        elif not entry.is_dir():
            yield entry, None if any_suffix or file_type_of(entry) else "of unknown type"
        elif entry.resolve() in seen:
            yield entry, "a link to a folder that is read already"
        else:
            yield from _walk(entry, seen, any_suffix=any_suffix)


def _saved_dataset_files(folder: Path) -> list[Path] | None:
    """Those of a `datasets.save_to_disk`. Its other Arrow files are the caches of `map` and `filter`."""
    state = folder / "state.json"
    if not (state.is_file() and (folder / "dataset_info.json").is_file()):
        return None
    try:
        return [folder / entry["filename"] for entry in json.loads(state.read_bytes())["_data_files"]]
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"{state} does not list the data set's files ({error!r}). Save the data set again.") from None


def suggestion(path: Path) -> str:
    folder = next(parent for parent in (*path.parents, Path()) if parent.is_dir())
    missing, *rest = path.relative_to(folder).parts
    names = sorted(entry.name for entry in folder.iterdir())
    if not names:
        return f"{folder} is empty."
    guess = folder / nearest(missing, names)
    if guess.joinpath(*rest).exists():
        guess = guess.joinpath(*rest)
    looks_like_hub_name = re.fullmatch(r"[\w-]+/[\w-]+", str(path))
    return f"Did you mean {guess}" + (f", or the hub's {HUB_PREFIX}{path}?" if looks_like_hub_name else "?")


def absolute_path(path: str, working_directory: Path) -> str:
    """A path from a config, made to hold in any working directory."""
    if SHARD_SEPARATOR in path and not os.path.exists(working_directory / path):  # noqa: PTH110
        return SHARD_SEPARATOR.join(absolute_path(part, working_directory) for part in path.split(SHARD_SEPARATOR))
    return path if path.startswith((HUB_PREFIX, "~")) else os.path.normpath(working_directory / path)

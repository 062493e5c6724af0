"""Finds the files that a path in the config names."""

import glob
import os
import re
from pathlib import Path
from typing import NamedTuple, Self

from harness.errors import UserError, nearest

HUB_PREFIX = "hf:"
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
}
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


def file_type_of(path: Path) -> str | None:
    return _FILE_TYPES.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def find_files(key: str, pattern: str, *, any_suffix: bool) -> list[Path]:
    """The files of a path, folder or glob, in an order that is the same on every machine."""
    if not pattern.strip():
        raise UserError(f"{key} is empty. Name a file, folder or glob, or set {key}=null.")
    path = Path(os.path.expanduser(pattern))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    try:
        matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
        found = {match: _data_files(match, any_suffix) if match.is_dir() else [match] for match in matches}
        if not found:
            raise UserError(f"{key}={pattern} matches no file. {suggestion(path)}")
    except OSError as error:
        raise UserError(f"{key}={pattern} cannot be read: {error.strerror}. Check the path.") from error
    files = sorted({file for files in found.values() for file in files})
    if not files:
        raise UserError(
            f"{key}={pattern} holds no data file ({', '.join(_FILE_TYPES)}, or one of these with .gz). "
            "For other names, set data.file_type."
        )
    for file in files:
        if not file.is_file():
            raise UserError(f"{file} is not a regular file. Data is read more than once, so save it to disk.")
    return files


def _data_files(folder: Path, any_suffix: bool) -> list[Path]:
    return [
        file
        for file in folder.rglob("*")
        if (any_suffix or file_type_of(file))
        and not file.is_dir()
        and not _NOT_DATA.fullmatch(file.name)
        and not any(part.startswith((".", "~$")) for part in file.relative_to(folder).parts)
    ]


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
    return path if path.startswith((HUB_PREFIX, "~")) else os.path.normpath(working_directory / path)

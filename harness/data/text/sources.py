"""One interface to local files, hub data sets and the built-in data."""

import io
import json
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from harness.config.fields import Paths, as_list
from harness.data.config import TextConfig
from harness.data.text.builtin import BUILTIN
from harness.data.text.read_tables import NEEDS_EXTRA
from harness.errors import UserError
from harness.io.digests import file_digest
from harness.io.files import open_raw
from harness.io.paths import HUB_PREFIX, HubName, file_type_of, find_files

_TEST_WORDS = {"test", "testing", "val", "valid", "validation", "dev", "eval", "evaluation", "heldout", "holdout"}


@dataclass(frozen=True)
class Source:
    name: str
    file_type: str | None
    size: int  # in bytes, for the progress bar
    open: Callable[[], IO[bytes]]
    digest: Callable[[], str]  # of the current content

    @property
    def is_columnar(self) -> bool:
        return self.file_type in ("parquet", "arrow")

    def location(self, line: int) -> str:
        return f"{self.name}, {'row' if self.is_columnar else 'line'} {line}"


@dataclass(frozen=True)
class Listing:
    """What some paths name."""

    sources: list[Source]
    given_files: list[Path] = field(default_factory=list)  # the local ones, as the paths spell them
    passed_over: dict[str, str] = field(default_factory=dict)  # from a file to the reason
    test_files: list[Path] = field(default_factory=list)  # found among others, though their names say test or the like
    also_evaluated: dict[str, str] = field(default_factory=dict)  # from a file to where

    @property
    def files(self) -> list[Path]:
        return [file.resolve() for file in self.given_files]


def find_sources(key: str, paths: Paths, config: TextConfig, taken: dict[Path, str] | None = None) -> Listing:
    """`taken` maps each file that is evaluated on to its key. Such a file is passed over if found among others."""
    listing, stated = Listing([]), None if config.file_type == "auto" else config.file_type
    for path in as_list(paths):
        if path.startswith(HUB_PREFIX):
            listing.sources.extend(
                _file(file, f"{path} ({file.name})", "arrow", config) for file in _download(key, path)
            )
            continue
        files, passed_over = find_files(key, path, any_suffix=stated is not None)
        evaluated = {file: f"it is in {taken[file.resolve()]}" for file in files if taken and file.resolve() in taken}
        if len(evaluated) < len(files):
            files, passed_over = [file for file in files if file not in evaluated], passed_over | evaluated
        else:
            listing.also_evaluated.update({str(file): where for file, where in evaluated.items()})
        listing.sources.extend(_file(file, str(file), stated or file_type_of(file), config) for file in files)
        listing.given_files.extend(files)
        listing.passed_over.update({str(file): reason for file, reason in passed_over.items()})
        listing.test_files.extend(_test_files(files))
    return listing


def _test_files(files: list[Path]) -> list[Path]:
    common = Path(os.path.commonpath([file.absolute().parent for file in files]))
    named = [
        file
        for file in files
        if _TEST_WORDS
        & set(re.findall(r"([a-z]+?)(?:sets?|data)?(?![a-z])", str(file.absolute().relative_to(common)).lower()))
    ]
    return named if len(named) < len(files) else []


def builtin_source(name: str) -> Source:
    def as_json_lines() -> IO[bytes]:
        return io.BufferedReader(io.BytesIO("\n".join(map(json.dumps, BUILTIN[name]())).encode()))

    return Source(f"the built-in {name}", "json", 1, as_json_lines, lambda: f"{name} of Python {sys.version}")


def _file(path: Path, name: str, file_type: str | None, config: TextConfig) -> Source:
    def digest() -> str:
        try:
            return file_digest(path, config.cache_root())
        except OSError as error:
            raise UserError(f"{error.filename or name} cannot be opened: {error.strerror}.") from error

    return Source(name, file_type, path.stat().st_size, lambda: open_raw(path), digest)


def _download(key: str, path: str) -> list[Path]:
    """The Arrow files in which `datasets` keeps a split."""
    name, config, split = HubName.parse(key, path)
    try:
        import datasets
    except ImportError as error:
        raise UserError(f"{key}={path} {NEEDS_EXTRA}") from error
    try:
        dataset = datasets.load_dataset(name, config, split=split)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise UserError(
            f"{key}={path} cannot be loaded: {error}\nCheck the network and hf:NAME[:CONFIG][@SPLIT]."
        ) from error
    return [Path(entry["filename"]) for entry in dataset.cache_files]

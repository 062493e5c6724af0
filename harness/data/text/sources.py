"""One interface to local files, hub data sets and the built-in data."""

import io
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from harness.data.config import TextConfig
from harness.data.text.builtin import BUILTIN
from harness.data.text.read_tables import NEEDS_EXTRA
from harness.errors import UserError
from harness.io.digests import file_digest
from harness.io.files import open_raw
from harness.io.paths import HUB_PREFIX, HubName, file_type_of, find_files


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


def find_sources(key: str, path: str, config: TextConfig) -> list[Source]:
    if path.startswith(HUB_PREFIX):
        files = _download(key, path)
        return [_file(file, f"{path} ({file.name})", "arrow", config) for file in files]
    stated = None if config.file_type == "auto" else config.file_type
    files = find_files(key, path, any_suffix=stated is not None)
    return [_file(file, str(file), stated or file_type_of(file), config) for file in files]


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

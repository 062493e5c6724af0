"""Reading and writing the diagnostics' files, which a kill may have cut short. Imports no torch."""

import codecs
import gzip
import io
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from harness.errors import UserError

_GZIP = b"\x1f\x8b"


def read_lines(path: Path) -> Iterator[str]:
    """Any text file as shells and editors save it: gzipped or not, UTF-8 or UTF-16, with any line ending."""
    try:
        with path.open("rb") as file:
            stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
            with io.TextIOWrapper(stream, _encoding(stream.peek(4)[:4]), errors="replace") as text:
                yield from text
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read {path}: {reason}. Check the path, and that the file is whole.") from error


def read_records(path: Path, version: int = 1) -> Iterator[dict[str, Any]]:
    """The objects of a JSON Lines file, if it exists. A last line that a kill cut short is left out."""
    if not path.exists():
        return
    for number, line in enumerate(read_lines(path), start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except ValueError:
            if not line.endswith("\n"):
                return
            raise UserError(f"{path}, line {number}, is not JSON. Mend or delete that line.") from None
        yield _checked(record, version, f"{path}, line {number},")


def read_document(path: Path, version: int = 1) -> dict[str, Any]:
    try:
        return _checked(json.loads("".join(read_lines(path))), version, str(path))
    except ValueError as error:
        raise UserError(f"{path} is not JSON ({error}). Restore it from a copy.") from None


def read_settings(run: Path) -> dict[str, Any]:
    """A run's `config.yaml` as plain values, with nothing in it resolved. Empty if the run never wrote one."""
    path = run / "config.yaml"
    try:
        settings = yaml.safe_load("".join(read_lines(path))) if path.exists() else {}
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not YAML ({error}). Restore it from a copy.") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path} holds no config keys. Restore it from a copy.")
    return settings


def flattened(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat


def write_whole(path: Path, text: str) -> Path:
    """A reader sees the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    partial.write_text(text, encoding="utf-8", errors="replace")
    return partial.replace(path)


def rank_folders(diag: Path) -> dict[int, Path]:
    named = {folder.name.removeprefix("rank"): folder for folder in diag.glob("rank*") if folder.is_dir()}
    return dict(sorted((int(rank), folder) for rank, folder in named.items() if rank.isdecimal()))


def _checked(record: Any, version: int, where: str) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise UserError(f"{where} is not a JSON object. Restore it from a copy.")
    if record.get("version", version) != version:
        raise UserError(f"{where} has format version {record['version']}. Use the Lockstep that wrote it.")
    return record


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if start[1::2] == b"\0\0" != start[::2]:
        return "utf-16-le"
    return "utf-16-be" if start[::2] == b"\0\0" != start[1::2] else "utf-8-sig"

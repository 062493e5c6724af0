"""Reading files that a kill may have cut short, and writing ones that it cannot. Imports no torch."""

import codecs
import gzip
import io
import json
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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


def read_document(path: Path, version: int = 1) -> dict[str, Any]:
    try:
        return of_version(json.loads("".join(read_lines(path))), version, str(path))
    except ValueError as error:
        raise UserError(f"{path} is not JSON ({error}). Restore it from a copy.") from None


def write_whole(path: Path, content: str | bytes) -> Path:
    """A reader sees the old file or the new one, never a part."""
    partial = _partial(path)
    try:
        partial.write_bytes(content if isinstance(content, bytes) else content.encode(errors="replace"))
        return partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """It appears only once it is whole, and a rename never replaces anything but an empty folder."""
    partial = _partial(path)
    try:
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise UserError(f"{path} already exists. Choose another --output, or move it away.")
        partial.mkdir(parents=True)
        yield partial
        partial.rename(path)
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}. Choose another --output.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def of_version(record: Any, version: int, where: str) -> dict[str, Any]:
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


def _partial(path: Path) -> Path:
    return path.parent / f".{path.name}.{uuid.uuid4().hex}.partial"

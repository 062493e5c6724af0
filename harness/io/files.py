"""Opening users' files, JSON and JSON Lines, and atomic writes. Imports no torch."""

import errno
import io
import json
import lzma
import math
import os
import re
import shutil
import stat
import uuid
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import xopen

from harness.errors import UserError
from harness.redaction import redact

# What reading a damaged or truncated file may raise, compressed or not.
READ_ERRORS = (OSError, EOFError, zlib.error, (xopen.isal_zlib or zlib).error, lzma.LZMAError, xopen.zstd.ZstdError)
_WITH_BYTE_ORDER_MARK = ("utf-8-sig", "utf-16", "utf-32")
_STEP_OF_LINE = re.compile(rb'^\{"step": (\d+)|^step phase=.* step=(\d+)$')  # in JSON Lines, or in a phase log
_TAIL_BYTES = 1 << 16
_full_disk_handlers: list[Callable[[], None]] = []


def open_raw(path: Path) -> IO[bytes]:
    """Without its name, which xopen would trust over its content: browsers unpack a download and keep the `.gz`."""
    return os.fdopen(os.open(path, os.O_RDONLY), "rb")


@contextmanager
def open_file(source: Path | IO[bytes], *, text: bool = True, encoding: str | None = None) -> Iterator[Any]:
    """Open a user's file, compressed or not. Pass `open_raw(path)` to follow the progress with its `tell()`.

    Text is UTF-8, UTF-16 or UTF-32, unless `encoding` is given and the file has no byte-order mark. Bytes that do not
    decode become lone surrogates, so that the caller can name their line.
    """
    file: Any
    with open_raw(source) if isinstance(source, Path) else source as raw, xopen.xopen(raw, "rb", threads=0) as file:
        if text:
            detected = json.detect_encoding(file.peek(4)[:4])
            encoding = encoding if encoding and detected not in _WITH_BYTE_ORDER_MARK else detected
        yield io.TextIOWrapper(file, encoding, errors="surrogateescape") if text else file


def read_lines(path: Path) -> Iterator[str]:
    """For logs and our own files. Bytes that do not decode become U+FFFD."""
    try:
        with open_file(path) as file:
            file.reconfigure(errors="replace")
            yield from file
    except READ_ERRORS as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read {path}: {reason}. Check the path, and that the file is complete.") from error


def read_json_file(path: Path, version: int = 1) -> dict[str, Any]:
    try:
        return check_version(json.loads("".join(read_lines(path))), version, str(path))
    except ValueError as error:
        raise UserError(f"{path} is not JSON ({error}). Restore it from a copy.") from None


def write_atomic(path: Path, content: str | bytes) -> Path:
    with replacing(path) as file:
        file.write(content if isinstance(content, bytes) else content.encode(errors="replace"))
    return path


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write and rename, so that a reader sees the old file or the new one."""
    partial = _partial(path)
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A `staged_folder` for a command's `--output`. It replaces nothing but an empty folder."""
    try:
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise UserError(f"{path} already exists. Choose another --output, or move it away.")
        with staged_folder(path, _partial(path)) as folder:
            yield folder
    except Exception as error:
        if not (reason := out_of_space(error) or (isinstance(error, OSError) and (error.strerror or str(error)))):
            raise
        raise UserError(f"{path} cannot be written: {reason}. Choose another --output.") from error


@contextmanager
def staged_folder(path: Path, partial: Path) -> Iterator[Path]:
    """Yields `partial`, which is renamed to `path` on success, with the permissions that the umask gives."""
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        mode = stat.S_IMODE(partial.stat().st_mode)
        yield partial
        for each in (partial, *partial.rglob("*")):  # safetensors writes with mode 600, and a copy keeps its source's
            current = each.lstat().st_mode
            wanted = mode if stat.S_ISDIR(current) else mode & (0o777 if current & 0o100 else 0o666)
            if stat.S_IMODE(current) != wanted and not stat.S_ISLNK(current):
                each.chmod(wanted)
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def out_of_space(error: BaseException | None) -> str | None:
    """The system's words, if `error` comes from a full disk, a quota or a limit on file sizes."""
    if error is None or isinstance(error, UserError):
        return None
    # safetensors, tokenizers and shutil.copytree pass the error on only as text.
    reasons = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
    return next((each for each in reasons if each in str(error)), None) or out_of_space(error.__context__)


@contextmanager
def on_full_disk(make_room: Callable[[], None]) -> Iterator[None]:
    """Inside it, `write_with_room` calls `make_room` and tries again."""
    _full_disk_handlers.append(make_room)
    try:
        yield
    finally:
        _full_disk_handlers.remove(make_room)


def write_with_room(write: Callable[[], object]) -> None:
    """`write` must be safe to repeat, as `flush` is."""
    try:
        write()
    except OSError as error:
        if not (_full_disk_handlers and out_of_space(error)):
            raise
        _full_disk_handlers[-1]()
        write()


def check_version(record: Any, version: int, where: str) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise UserError(f"{where} is not a JSON object. Restore it from a copy.")
    if record.get("version", version) != version:
        raise UserError(f"{where} has format version {record['version']}. Use the Lockstep that wrote it.")
    return record


def _partial(path: Path) -> Path:
    return path.parent / f".{path.name}.{uuid.uuid4().hex}.partial"


class JsonLines:
    """Appends and flushes line by line, so that a killed run keeps its record. Each line has the format's version."""

    def __init__(self, path: Path, version: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("a", encoding="utf-8")
        self._version = version

    def write(self, row: Mapping[str, Any]) -> None:
        self.write_line(json.dumps(_strict(redact({**row, "version": self._version}))))

    def write_line(self, line: str) -> None:
        """As it is, for a caller that writes numbers in every step: encoding takes a tenth of a millisecond."""
        self._file.write(line + "\n")
        write_with_room(self._file.flush)

    def close(self) -> None:
        self._file.close()


def read_jsonl(path: Path, version: int = 1) -> Iterator[dict[str, Any]]:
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
            raise UserError(f"{path}, line {number}, is not JSON. Fix or delete that line.") from None
        yield check_version(record, version, f"{path}, line {number},")


def last_of_jsonl(path: Path, version: int = 1) -> dict[str, Any]:
    """Empty if there is none. A file that ends in a whole record is not read from its start."""
    if path.is_file():
        with path.open("rb") as file, suppress(ValueError):  # the full reader then names the line
            file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
            *_, _, last, _ = file.read().split(b"\n")
            return check_version(json.loads(last), version, f"The last line of {path}")
    return next(iter(deque(read_jsonl(path, version), maxlen=1)), {})


def truncate_after(path: Path, last_step: float = math.inf) -> None:
    """Cuts a file of lines, if it exists, at its first line that is incomplete or of a later step."""
    if not path.exists():
        return
    with path.open("r+b") as file:
        kept = 0
        for line in file:
            step = _STEP_OF_LINE.match(line)
            if not line.endswith(b"\n") or b"\0" in line or (step and int(step[1] or step[2]) > last_step):
                break  # a kill can leave half a line, and a power cut can leave zeros
            kept += len(line)
        file.truncate(kept)


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

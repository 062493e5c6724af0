"""From a file's bytes to its records: compression, encoding and the choice of reader."""

import codecs
import gzip
import io
import zlib
from collections.abc import Generator, Iterator
from typing import IO, cast

from harness.data.config import TextConfig
from harness.data.text.formats import FormatReader
from harness.data.text.read_json import read_json
from harness.data.text.read_tables import read_arrow, read_csv
from harness.data.text.records import NOT_DECODED, BrokenFile, Record, first_non_character
from harness.data.text.samples import Text
from harness.data.text.sources import Source
from harness.errors import UserError

PIECE_CHARS = 1 << 19

_BYTE_ORDER_MARKS = {  # UTF-32's come first because one of them starts like UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_UNREADABLE = {
    b"PK\x03\x04": "is a zip archive or a workbook. Unpack it, or save the sheet as CSV.",
    b"\xd0\xcf\x11\xe0": "is an Office file. Save it as CSV or plain text.",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd. Unpack it; only gzip is read directly.",
    b"\xfd7zXZ": "is compressed with xz. Unpack it; only gzip is read directly.",
    b"BZh91AY": "is compressed with bzip2. Unpack it; only gzip is read directly.",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run git lfs pull.",
}


def read_records(source: Source, file: IO[bytes], config: TextConfig) -> Generator[Record, None, None]:
    try:
        if _peek(file).startswith(b"\x1f\x8b"):
            file = cast(IO[bytes], gzip.GzipFile(fileobj=file))
        yield from _read_unpacked(source, file, config)
    except BrokenFile as problem:
        raise UserError(f"{source.name}, {problem}") from None
    except UnicodeError as error:
        raise UserError(f"{source.name}: {NOT_DECODED}") from error
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{source.name} cannot be read ({error}). Copy or export it again.") from error


def _read_unpacked(source: Source, file: IO[bytes], config: TextConfig) -> Iterator[Record]:
    head = _peek(file)
    for signature, problem in _UNREADABLE.items():
        if head.startswith(signature):
            raise UserError(f"{source.name} {problem}")
    if source.is_columnar:
        yield from read_arrow(file, source.name, parquet=source.file_type == "parquet")
        return
    text = io.TextIOWrapper(file, detect_encoding(head, config.encoding), errors="surrogateescape")
    try:
        start = text.read(1024)
        text.seek(0)
        if "\0" in start:
            raise UserError(f"{source.name} holds NUL bytes, so it is not text. Check the file, or set data.encoding.")
        if source.file_type == "csv":
            yield from read_csv(text, FormatReader(config.fields, pairs=False).recognises)
        elif source.file_type == "json" or (config.file_type == "auto" and _looks_like_json(start)):
            yield from read_json(text)
        elif source.file_type == "text":
            yield from _read_plain(text)
        else:
            raise UserError(
                f"The name of {source.name} does not say what it holds. "
                "Set data.file_type to json, csv, text, parquet or arrow."
            )
    finally:
        text.detach()  # the file is the caller's to close


def _peek(file: IO[bytes]) -> bytes:
    head = file.read(1024)
    file.seek(0)
    return head


def _looks_like_json(start: str) -> bool:
    return "".join(start.split()).startswith(('{"', '[{"'))


def detect_encoding(head: bytes, stated: str | None) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    if stated:
        return stated
    # Without a mark, UTF-16 gives itself away by the zero half of each Latin letter.
    for half, encoding in ((head[1::2], "utf-16-le"), (head[::2], "utf-16-be")):
        if half.count(0) > len(half) / 2:
            return encoding
    return "utf-8"


def _read_plain(text: IO[str]) -> Iterator[Record]:
    """One document, in pieces that end at a line's end, so that a file of any size fits in memory."""

    def next_piece() -> str:
        return text.read(PIECE_CHARS) + text.readline(PIECE_CHARS)

    line, opens, piece = 1, True, next_piece()
    while piece:
        if (bad := first_non_character(piece)) is not None:
            raise BrokenFile(line + piece.count("\n", 0, bad), NOT_DECODED)
        following = next_piece()
        yield Record(line, Text(piece, opens=opens, closes=not following), len(piece))
        line, opens, piece = line + piece.count("\n"), False, following

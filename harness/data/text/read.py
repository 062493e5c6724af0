"""Reads a file's records with the reader for its type."""

from collections.abc import Generator, Iterator
from typing import IO

from harness.data.config import TextConfig
from harness.data.text.formats import FormatReader
from harness.data.text.read_json import read_json
from harness.data.text.read_tables import read_arrow, read_csv
from harness.data.text.records import NOT_DECODED, BrokenFile, Record, Text, as_user_errors, first_surrogate
from harness.data.text.sources import Source
from harness.errors import UserError
from harness.io.files import open_file

PIECE_CHARS = 1 << 19

_UNREADABLE = {
    b"PK\x03\x04": "is a zip archive or a workbook. Unpack it, or save the sheet as CSV.",
    b"\xd0\xcf\x11\xe0": "is an Office file. Save it as CSV or plain text.",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run git lfs pull.",
}


def read_records(
    source: Source, raw: IO[bytes], config: TextConfig, *, pairs: bool = False
) -> Generator[Record, None, None]:
    with (
        as_user_errors(source.name),
        open_file(raw, text=not source.is_columnar, encoding=config.encoding) as file,
    ):
        head = (file if source.is_columnar else file.buffer).peek(64)
        for signature, problem in _UNREADABLE.items():
            if head.startswith(signature):
                raise UserError(f"{source.name} {problem}")
        if source.is_columnar:
            yield from read_arrow(file, source.name, parquet=source.file_type == "parquet")
        else:
            yield from _read_text(source, file, config, FormatReader(config, pairs=pairs))


def _read_text(source: Source, text: IO[str], config: TextConfig, formats: FormatReader) -> Iterator[Record]:
    start = text.read(1024)
    text.seek(0)
    if "\0" in start:
        raise UserError(f"{source.name} holds NUL bytes, so it is not text. Check the file, or set data.encoding.")
    if source.file_type == "csv":
        hint = f"Start the table with a row of column names, and name yours with {formats.naming_hint}."
        return read_csv(text, formats.recognises, hint)
    if source.file_type == "json" or (config.file_type == "auto" and _looks_like_json(start)):
        return read_json(text)
    if source.file_type == "text":
        return _read_plain(text)
    raise UserError(
        f"The type of {source.name} cannot be told from its name. "
        "Set data.file_type to json, csv, text, parquet or arrow."
    )


def _looks_like_json(start: str) -> bool:
    return "".join(start.split()).startswith(('{"', '[{"'))


def _read_plain(text: IO[str]) -> Iterator[Record]:
    """One document, yielded in pieces that end at a line break, so that a file of any size fits in memory."""

    def next_piece() -> str:
        return text.read(PIECE_CHARS) + text.readline(PIECE_CHARS)

    line, opens, piece = 1, True, next_piece()
    while piece:
        if (bad := first_surrogate(piece)) is not None:
            raise BrokenFile(line + piece.count("\n", 0, bad), NOT_DECODED)
        following = next_piece()
        yield Record(line, Text(piece, opens=opens, closes=not following), len(piece))
        line, opens, piece = line + piece.count("\n"), False, following

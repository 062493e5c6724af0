"""Readers for CSV as spreadsheets save it, Parquet and Arrow."""

import csv
import itertools
from collections.abc import Callable, Iterator
from typing import IO

from harness.data.text.records import (
    MAX_RECORD_CHARS,
    NOT_DECODED,
    TOO_LARGE,
    BrokenFile,
    BrokenRecord,
    Record,
    first_surrogate,
    numbered_lines,
)
from harness.errors import UserError

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 20
_QUOTING = 'Put the whole cell in quotes, and double each " inside it.'
_NAME_FIELDS = (
    "Start the table with a row of column names, and name yours with data.fields.prompt and "
    "data.fields.completion, or with data.fields.text."
)

NEEDS_EXTRA = "needs the optional datasets extra: pip install datasets."


def read_csv(
    text: IO[str], is_header: Callable[[list[str]], bool], header_hint: str = _NAME_FIELDS
) -> Iterator[Record]:
    """Rows as dictionaries of strings. An empty cell is treated as a missing field."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    lines = (line for _, line in numbered_lines(text))
    head = list(itertools.islice(lines, _HEADER_SEARCH_LINES))
    if not any(line.strip() for line in head):
        return
    header_line, delimiter, header = _find_header(head, is_header, header_hint)
    line = header_line + 1
    # A header typed as "question, answer" shows that the space belongs to the delimiter, not to the cells.
    spaced = len(header) > 1 and not header[0].startswith(" ") and all(name.startswith(" ") for name in header[1:])
    body = itertools.chain(head[header_line:], lines)
    rows = csv.reader(body, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    try:
        for cells in rows:
            joined = "".join(cells)
            if len(joined) > MAX_RECORD_CHARS:
                raise BrokenFile(line, TOO_LARGE)
            if joined.strip(" \t\x1a") and [cell.lstrip("\ufeff") for cell in cells] != header:
                yield Record(line, _row(header, cells, delimiter), len(joined))
            line = header_line + rows.line_num + 1
    except csv.Error as error:
        raise BrokenFile(line, f"the row's quotes do not match ({error}). {_QUOTING}") from None


def _find_header(head: list[str], is_header: Callable[[list[str]], bool], hint: str) -> tuple[int, str, list[str]]:
    """The line number, delimiter and cells of the first row that names known fields. Earlier lines are skipped."""
    candidates = []
    for number, line in enumerate(head, start=1):
        splits = [(number, mark, next(csv.reader([line], delimiter=mark))) for mark in _DELIMITERS]
        candidates += sorted(splits, key=lambda split: -len(split[2]))
    for number, delimiter, cells in candidates:
        if is_header(cells):
            names = [cell.strip().lower() for cell in cells if cell.strip()]
            if twice := [name for name in names if names.count(name) > 1]:
                raise BrokenFile(number, f"two columns are called {twice[0]!r}. Rename one.")
            return number, delimiter, cells
    number, _, cells = next((split for split in candidates if len(split[2]) > 1), candidates[0])
    if first_surrogate(head[number - 1]) is not None:
        raise BrokenFile(number, NOT_DECODED)
    columns = ", ".join(repr(cell[:40]) for cell in cells[:20])
    raise BrokenFile(number, f"the columns {columns} fit no known format. {hint}")


def _row(header: list[str], cells: list[str], delimiter: str) -> dict[str, str] | BrokenRecord:
    if first_surrogate("".join(cells)) is not None:
        return BrokenRecord(NOT_DECODED)
    last_named = max(index for index, name in enumerate(header) if name.strip())
    if any(cell.strip() for cell in cells[last_named + 1 :]):
        return BrokenRecord(f"the row has more cells than the header. Does one hold a {delimiter!r}? {_QUOTING}")
    return {name: cell for name, cell in zip(header, cells, strict=False) if cell}


def read_arrow(file: IO[bytes], name: str, *, parquet: bool) -> Iterator[Record]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise UserError(f"Reading {name} {NEEDS_EXTRA}") from error

    rows = itertools.count(1)
    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(256) if parquet else pyarrow.ipc.open_stream(file)
        for batch in batches:
            for index, value in enumerate(batch.to_pylist()):
                size = batch.slice(index, 1).nbytes
                yield Record(next(rows), BrokenRecord(TOO_LARGE) if size > MAX_RECORD_CHARS else value, size)
    except pyarrow.ArrowException as error:
        kind = "Parquet file" if parquet else "Arrow stream"
        raise UserError(f"{name} is not a readable {kind} ({error}). Copy or export it again.") from error

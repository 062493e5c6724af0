"""Readers for CSV as spreadsheets save it, Parquet and Arrow."""

import csv
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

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
_ROWS_AT_ONCE = 256
_QUOTING = 'Put the whole cell in quotes, and double each " inside it.'
_NO_DELIMITER = "\x1f"  # in a table of one column, a comma is text

NEEDS_EXTRA = "needs the optional datasets extra: pip install datasets."


def read_csv(text: IO[str], is_header: Callable[[list[str]], bool], header_hint: str) -> Iterator[Record]:
    """Rows as dictionaries of strings. An empty cell is treated as a missing field."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))

    def lines_after(count: int) -> Iterator[str]:
        text.seek(0)
        return (line for number, line in numbered_lines(text) if number > count)

    head = list(itertools.islice(lines_after(0), _HEADER_SEARCH_LINES))
    if not any(line.strip() for line in head):
        return
    header_line, delimiter, header = _find_header(head, is_header, header_hint)
    line, above = header_line + 1, sum(bool(each.strip(_DELIMITERS + ' "\n')) for each in head[: header_line - 1])
    # A header typed as "question, answer" shows that the space belongs to the delimiter, not to the cells.
    spaced = len(header) > 1 and not header[0].startswith(" ") and all(name.startswith(" ") for name in header[1:])
    delimiter = delimiter if len(header) > 1 else _NO_DELIMITER
    may_be_unquoted = delimiter in ("\t", _NO_DELIMITER) and '"' not in head[header_line - 1]
    is_unquoted = may_be_unquoted and _quotes_are_text(partial(lines_after, header_line), delimiter, len(header))
    quoting: Any = csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL
    rows = csv.reader(
        lines_after(header_line), delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True
    )
    try:
        for cells in rows:
            joined = "".join(cells)
            if len(joined) > MAX_RECORD_CHARS:
                raise BrokenFile(line, TOO_LARGE)
            if joined.strip(" \t\x1a") and [cell.lstrip("\ufeff") for cell in cells] != header:
                yield Record(line, _row(header, cells, delimiter), len(joined), above)
                above = 0
            line = header_line + rows.line_num + 1
    except csv.Error as error:
        raise BrokenFile(line, f"the row's quotes do not match ({error}). {_QUOTING}") from None


def _quotes_are_text(lines: Callable[[], Iterator[str]], delimiter: str, columns: int) -> bool:
    """Many tools write tab-separated text unquoted: a quote then breaks CSV's rules or joins lines that are rows."""
    rows = csv.reader(lines(), delimiter=delimiter, strict=True)
    try:
        if sum(1 for _ in rows) == rows.line_num or columns == 1:
            return False
    except csv.Error as error:
        if columns == 1 and "end of data" in str(error):  # it may as well be a quoted cell that was cut short
            return False
    return all(line.count(delimiter) == columns - 1 for line in lines() if line.strip())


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


def read_arrow(file: Any, name: str, *, parquet: bool) -> Iterator[Record]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise UserError(f"Reading {name} {NEEDS_EXTRA}") from error

    rows = itertools.count(1)
    try:
        if parquet:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(_ROWS_AT_ONCE)
        elif file.peek(6).startswith(b"ARROW1"):  # the file format, also called Feather; `datasets` writes streams
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(file)
        for part in (batch.slice(at, _ROWS_AT_ONCE) for batch in batches for at in range(0, len(batch), _ROWS_AT_ONCE)):
            for index, value in enumerate(part.to_pylist(maps_as_pydicts="lossy")):
                size = part.slice(index, 1).nbytes
                yield Record(
                    next(rows), BrokenRecord(TOO_LARGE) if size > MAX_RECORD_CHARS else _without_nulls(value), size
                )
    except pyarrow.ArrowException as error:
        kind = "Parquet" if parquet else "Arrow"
        raise UserError(f"{name} is not a readable {kind} file ({error}). Copy or export it again.") from error


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object of a column the keys of all the others, as nulls: one tool's arguments to every call."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None or key == "content"}
    return (
        list(map(_without_nulls, value))
        if isinstance(value, list) and value and isinstance(value[0], dict | list)
        else value
    )

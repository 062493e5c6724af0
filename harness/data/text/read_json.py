"""Streaming readers for JSON Lines, a JSON array, concatenated indented objects, and pandas' tables."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from harness.data.text.records import (
    JSON_DECODER,
    MAX_RECORD_CHARS,
    NOT_DECODED,
    TOO_DEEP,
    TOO_LARGE,
    BrokenFile,
    BrokenRecord,
    Record,
    check_depth,
    first_surrogate,
    invalid_json,
    numbered_lines,
    parse_json,
)

_BLOCK = 1 << 16
_PADDING = " \t\n\ufeff\x1a"  # concatenated files have byte-order and end-of-file marks between records
_CONTENT = re.compile(f"[^{_PADDING}]")


def read_json(text: IO[str]) -> Iterator[Record]:
    head = text.read(_BLOCK).lstrip(_PADDING)
    text.seek(0)
    if head.startswith("["):
        return _array(_Scanner(text))
    first_line, _, rest = head.partition("\n")
    spans_lines = first_line.rstrip().endswith(("{", "[", ",")) and not rest.startswith("{")
    return _with_tables_as_rows(_objects(_Scanner(text)) if spans_lines else _lines(text))


def _with_tables_as_rows(records: Iterator[Record]) -> Iterator[Record]:
    for record in records:
        if (rows := _table_rows(record.value)) is None:
            yield record
        else:
            yield from (Record(record.line, row, record.size // len(rows)) for row in rows)


def _table_rows(table: Any) -> list[Any] | None:
    """The rows of a whole table as pandas' `to_json` writes it, or None for anything else."""
    if not (isinstance(table, dict) and table and all(isinstance(part, dict | list) for part in table.values())):
        return None
    if table.keys() == {"schema", "data"} and isinstance(table["data"], list):
        return table["data"]
    if table.keys() - {"index"} == {"columns", "data"} and all(isinstance(row, list) for row in table["data"]):
        return [dict(zip(map(str, table["columns"]), row, strict=False)) for row in table["data"]]
    if not all(isinstance(part, dict) and part for part in table.values()):
        return None
    if all(map(str.isdecimal, table)):
        return list(table.values())
    labels = dict.fromkeys(label for column in table.values() for label in column)
    is_flat = all(isinstance(cell, str) for column in table.values() for cell in column.values())
    if all(map(str.isdecimal, labels)) or (is_flat and not {"role", "from"} & set(map(str.lower, labels))):
        return [{name: column.get(label) for name, column in table.items()} for label in labels]
    return None


def _lines(text: IO[str]) -> Iterator[Record]:
    for number, line in numbered_lines(text):
        if not (source := line.strip(_PADDING)):
            continue
        try:
            if first_surrogate(source) is not None:
                raise BrokenRecord(NOT_DECODED)
            value = parse_json(source, "the record")
        except BrokenRecord as problem:
            value = problem
        yield Record(number, value, len(source))


def _objects(scanner: "_Scanner") -> Iterator[Record]:
    while scanner.peek():
        yield scanner.record()


def _array(scanner: "_Scanner") -> Iterator[Record]:
    while scanner.accept("["):
        while scanner.peek() and scanner.peek() != "]":
            yield scanner.record()
            if not scanner.accept(","):
                break
        if not scanner.peek():
            raise BrokenFile(scanner.line, "the file ends inside its JSON array. Copy or export it again.")
        if not scanner.accept("]"):
            raise BrokenFile(scanner.line, "a comma is missing between two records. Add it.")
    if scanner.peek():
        raise BrokenFile(scanner.line, "there is text after the end of the JSON array. Remove it.")


class _Scanner:
    """Parses JSON values from a sliding buffer, and counts lines."""

    def __init__(self, text: IO[str]) -> None:
        self.line = 1
        self._text = text
        self._buffer = ""
        self._at = 0

    def peek(self) -> str:
        """The next character that is not white space; empty at the end of the file."""
        while not (match := _CONTENT.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(match.start())
        return match[0]

    def accept(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def record(self) -> Record:
        while True:
            try:
                value, end = JSON_DECODER.raw_decode(self._buffer, self._at)
                break
            except RecursionError:
                raise BrokenFile(self.line, TOO_DEEP) from None
            except json.JSONDecodeError as error:
                cut_by_buffer = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if cut_by_buffer and len(self._buffer) - self._at > MAX_RECORD_CHARS:
                    raise BrokenFile(self.line, TOO_LARGE) from None
                if not (cut_by_buffer and self._read_more()):
                    self._advance(error.pos)
                    raise BrokenFile(self.line, invalid_json("the record", error)) from None
            except ValueError as error:
                raise BrokenFile(self.line, invalid_json("the record", error)) from None
        line, source = self.line, self._buffer[self._at : end]
        self._advance(end)
        try:
            if (bad := first_surrogate(source)) is not None:
                line += source.count("\n", 0, bad)
                raise BrokenRecord(NOT_DECODED)
            check_depth(value, source)
        except BrokenRecord as problem:
            value = problem
        return Record(line, value, len(source))

    def _advance(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        unread = len(self._buffer) - self._at
        # Doubling keeps the repeated parsing of one long record linear.
        more = self._text.read(min(max(unread, _BLOCK), MAX_RECORD_CHARS + 1 - unread))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

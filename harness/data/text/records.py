"""Raw records, their size limits and errors, and the four kinds of sample that they are parsed into."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import IO, Any, NamedTuple

from harness.errors import UserError
from harness.io.files import READ_ERRORS

Message = dict[str, Any]  # as chat templates expect it; `weight` 0 marks a reply that is not a target


@dataclass(frozen=True)
class Text:
    """A document, or a piece of a long one. Every token is a target."""

    text: str
    opens: bool = True  # this piece starts the document
    closes: bool = True  # this piece ends it


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class Completion:
    """Text that continues a prompt. With a chat template, `as_chat` is used instead."""

    prompt: str
    answer: str
    as_chat: Chat | None = None


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    targets: list[bool]


Sample = Text | Chat | Completion | Tokens


MAX_RECORD_CHARS = 16_000_000
MAX_DEPTH = 64
BY_COLUMN = " If the file holds a table by column, save it by row: to_json(orient='records', lines=True)."
TOO_LARGE = f"the record is longer than the limit of {MAX_RECORD_CHARS:,} characters. Split it.{BY_COLUMN}"
TOO_DEEP = f"the record nests deeper than the limit of {MAX_DEPTH} levels. Flatten it."
NOT_DECODED = (
    "some bytes are not text in the encoding that was assumed. "
    "Save the file as UTF-8, or set data.encoding (Excel on Windows often uses cp1252)."
)
_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_PYTHON_CHARS = 1_000_000  # Python's parser needs far more memory than JSON's


class JsonFloat(float):
    """Keeps its spelling, since 1.10 in a field of text is not 1.1."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


JSON_DECODER = json.JSONDecoder(strict=False, parse_float=JsonFloat)


class BrokenRecord(Exception):
    """One record is unusable, but reading can continue. The message is printed after the file name and line."""


class BrokenFile(Exception):
    """Reading cannot continue past this line."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


class Record(NamedTuple):
    line: int  # or row, in a file that has no lines
    value: Any  # a BrokenRecord if it could not be parsed
    size: int  # roughly, in characters
    lines_passed_over: int = 0  # before a table's first row, other than its header and blank lines


def numbered_lines(text: IO[str]) -> Iterator[tuple[int, str]]:
    """Numbered lines. A line longer than the record limit raises before it is read in full."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARS + 1), ""), start=1):
        if len(line) > MAX_RECORD_CHARS:
            raise BrokenFile(number, TOO_LARGE)
        yield number, line


def first_surrogate(text: str) -> int | None:
    """The index of the first lone surrogate: an undecodable byte, or half of an escaped pair."""
    match = None if text.isascii() else _SURROGATE.search(text)
    return match.start() if match else None


def check_depth(value: Any, source: str) -> None:
    if source.count("[") + source.count("{") <= MAX_DEPTH:
        return
    level = [value]
    for _ in range(MAX_DEPTH):
        children = chain.from_iterable(item.values() if isinstance(item, dict) else item for item in level)
        level = [child for child in children if isinstance(child, (dict, list))]
    if level:
        raise BrokenRecord(TOO_DEEP)


def parse_json(source: str, subject: str) -> Any:
    try:
        value = JSON_DECODER.decode(source)
    except RecursionError:
        raise BrokenRecord(TOO_DEEP) from None
    except ValueError as error:
        raise BrokenRecord(invalid_json(subject, error)) from None
    check_depth(value, source)
    return value


def invalid_json(subject: str, error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return f"{subject} holds a number with too many digits. Write it as text."
    nearby = error.doc[max(error.pos - 20, 0) : error.pos + 20].strip()
    return f"{subject} is not valid JSON ({error.msg.removesuffix(' at')} near {nearby!r}). Fix it."


def parse_if_string(value: Any, field: str) -> Any:
    """Parse a list or object that was saved as text: as JSON, or as Python prints it, which is what pandas saves."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value, f"field {field!r}")
    except BrokenRecord as not_json:
        if len(value) > _MAX_PYTHON_CHARS:
            raise
        try:  # NumPy separates the items of an array by line breaks
            literal = ast.literal_eval(value.strip().replace("}\n ", "},"))
            return parse_json(json.dumps(literal), f"field {field!r}")
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise not_json from None


def as_text(value: Any, field: str) -> str:
    if isinstance(value, JsonFloat):
        return value.spelling
    if type(value) in (int, float) and value == value:  # not NaN, which pandas writes for a missing value
        return str(value)
    if not isinstance(value, str):
        raise wrong_type(field, "text", value, BY_COLUMN * isinstance(value, list | dict))
    if first_surrogate(value) is not None:
        raise BrokenRecord(f"field {field!r} holds half of an escaped surrogate pair. Remove it.")
    return value


def wrong_type(field: str, expected: str, value: Any, hint: str = "") -> BrokenRecord:
    return BrokenRecord(f"field {field!r} must be {expected}, but it is {preview(value)}.{hint}")


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the longest common prefix."""
    if second[: len(first)] == first:
        return len(first)
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), len(second))


def preview(value: Any) -> str:
    text = json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."


@contextmanager
def as_user_errors(name: str) -> Iterator[None]:
    """Turns read errors into a `UserError` that names the file."""
    try:
        yield
    except BrokenFile as problem:
        raise UserError(f"{name}, {problem}") from None
    except UnicodeError as error:
        raise UserError(f"{name}: {NOT_DECODED}") from error
    except READ_ERRORS as error:
        raise UserError(f"{name} cannot be read ({error}). Copy or export it again.") from error

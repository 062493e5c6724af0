"""The four kinds of sample that records of any format are parsed into."""

from dataclasses import dataclass
from typing import Any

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

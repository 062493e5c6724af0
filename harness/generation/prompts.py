"""Prompts from records of any format that training reads, and a conversation's state while it is answered."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np

from harness.data.config import Fields, TextConfig
from harness.data.examples import Dataset, Document, TextExample
from harness.data.randomness import keyed_rng
from harness.data.text.formats import FormatReader
from harness.data.text.read import read_records
from harness.data.text.records import BrokenRecord, Chat, Completion, Message, Record, Sample, Text, parse_if_string
from harness.data.text.sources import Source
from harness.errors import UserError
from harness.generation.chat import ChatFormat
from harness.io.digests import value_digest

_PLAIN_PROMPT_TOKENS = 32
_TO_ANSWER = {"role": "assistant", "content": ""}
_ABOUT_THE_OLD_ANSWER = ("label", "kto_tag")
_PROMPT_COLUMNS = ("turns", "prompt", "question", "instruction", "query", "problem", "input")


@dataclass(frozen=True)
class Prompt:
    index: int  # among all prompts, in the order of the files
    location: str  # its file and line
    turns: list[Message | None]  # None marks each reply to generate
    tools: list[dict[str, Any]] | None

    @property
    def digest(self) -> str:
        return value_digest(repr((self.turns, self.tools)))[:16]


class PromptReader:
    def __init__(self, sources: list[Source], config: TextConfig) -> None:
        self._sources, self._config = sources, config
        self._formats = FormatReader(config, pairs=False)
        self.broken = 0  # records skipped under data.skip_broken

    def __iter__(self) -> Iterator[Prompt]:
        index = self.broken = 0
        for source in self._sources:
            with source.open() as file:
                for record in self._records(source, file):
                    try:
                        chat = self._chat(record.value)
                        turns = _turns_to_generate(chat.messages)
                    except BrokenRecord as problem:
                        if not self._config.skip_broken:
                            raise UserError(f"{source.location(record.line)}: {problem}") from None
                        self.broken += 1
                        continue
                    yield Prompt(index, source.location(record.line), turns, chat.tools)
                    index += 1

    def _records(self, source: Source, file: IO[bytes]) -> Iterator[Record]:
        config = self._csv_config(source) if source.file_type == "csv" else self._config
        for record in read_records(source, file, config):
            if isinstance(record.value, Text):  # a piece of a text file, which has one prompt per line
                lines = enumerate(record.value.text.split("\n"), start=record.line)
                yield from (Record(number, line.strip(), len(line)) for number, line in lines if line.strip())
            else:
                yield record

    def _csv_config(self, source: Source) -> TextConfig:
        """Map the prompt column to `fields.text`: the CSV reader accepts a header only if it matches a known format."""
        named = self._config.fields.prompt
        columns = [named] if named else _PROMPT_COLUMNS
        for config in (replace(self._config, fields=Fields(text=column)) for column in columns):
            with source.open() as file:
                try:
                    next(read_records(source, file, config), None)
                except UserError:
                    continue  # if no column matches, the caller's read raises the error
            return config
        return self._config

    def _chat(self, value: Any) -> Chat:
        match self._sample(value):
            case Chat() as chat:
                return chat
            case Completion(text, _, as_chat):
                return as_chat or Chat([{"role": "user", "content": text}])
            case Text(text):
                return Chat([{"role": "user", "content": text}])
        raise BrokenRecord("the record holds token ids, not a prompt. Give the text that they were made from.")

    def _sample(self, value: Any) -> Sample:
        if isinstance(value, BrokenRecord):
            raise value
        if isinstance(value, dict):
            if questions := self._questions(value):
                return Chat(
                    [message for text in questions for message in ({"role": "user", "content": text}, _TO_ANSWER)]
                )
            value = {key: item for key, item in value.items() if key not in _ABOUT_THE_OLD_ANSWER}
            if "messages" in value:  # some files carry both
                value = {key: item for key, item in value.items() if key != "input_ids"}
            keys = [key for key, item in value.items() if item is not None]
            answer = self._config.fields.completion or "completion"
            if not self._formats.recognises(keys):
                if self._formats.recognises([*keys, answer]):
                    value = {**value, answer: ""}
                elif not self._config.fields.named():
                    raise BrokenRecord(
                        f"the record has the fields {keys[:20]}, and none is known as a prompt. "
                        "Name yours with data.fields.prompt or data.fields.messages."
                    )
        parsed = self._formats.read(value)
        self._formats.refuse_media(parsed.format, parsed.unread)
        return parsed.samples[0]

    def _questions(self, record: dict[str, Any]) -> list[str] | None:
        """A list of user turns, as in MT-Bench and Spec-Bench."""
        names = [self._config.fields.prompt] if self._config.fields.prompt else _PROMPT_COLUMNS
        key = next((key for name in names for key in record if key.strip().lower() == name.lower()), "")
        value = parse_if_string(record[key], key) if key.strip().lower() == "turns" else record.get(key)
        return value if isinstance(value, list) and all(isinstance(text, str) for text in value) else None


def _turns_to_generate(messages: list[Message]) -> list[Message | None]:
    """Replace each assistant message with None, except a greeting, or a tool call whose result is in the record."""
    turns: list[Message | None] = []
    asked = False
    for index, message in enumerate(messages):
        asked = asked or (message["role"] == "user" and bool(message["content"].strip()))
        has_result = any(following["role"] == "tool" for following in messages[index + 1 : index + 2])
        if message["role"] != "assistant":
            turns.append(message)
        else:
            turns.append(None if asked and not has_result else {**message, "weight": 0})
    if not asked:
        raise BrokenRecord("the record has no user message to answer. Add one, or set data.skip_broken=true.")
    return turns if turns[-1] is None else [*turns, None]


@dataclass(frozen=True)
class Reply:
    message: dict[str, Any]
    cut_off: bool


@dataclass(frozen=True)
class LengthLimits:
    new_tokens: int  # of one reply
    length: int  # of a conversation


class Conversation:
    def __init__(self, prompt: Prompt, chat_format: ChatFormat, limits: LengthLimits) -> None:
        self.prompt, self._format, self._limits = prompt, chat_format, limits
        self.chat = Chat([], prompt.tools)
        self.replies: list[Reply] = []
        self.ids: list[int] = []  # the prompt of the next reply
        self.max_tokens = 0  # the token limit of the next reply; 0 once the conversation is over
        self.failure: str | None = None  # why it cannot be answered, after its file and line
        self._advance()

    @property
    def hit_length_limit(self) -> bool:
        """Whether it reached the length limit before all turns were answered."""
        return not self.max_tokens and len(self.chat.messages) < len(self.prompt.turns)

    def rng(self, seed: int) -> np.random.Generator:
        """For sampling the next reply. It does not depend on the batch or the server."""
        return keyed_rng(seed, "answer", self.prompt.index, len(self.replies))

    def add(self, reply: Reply) -> None:
        self.replies.append(reply)
        self.chat.messages.append({**reply.message, "cut_off": True} if reply.cut_off else reply.message)
        self._advance()

    def fail(self, reason: str) -> None:
        self.max_tokens, self.failure = 0, f"{self.prompt.location}: {reason}"

    def record(self) -> dict[str, Any]:
        return {"messages": self.chat.messages, **({"tools": self.chat.tools} if self.chat.tools else {})}

    def _advance(self) -> None:
        rest = self.prompt.turns[len(self.chat.messages) :]
        self.max_tokens = 0
        if not rest:
            return
        given = [message for message in rest[: rest.index(None)] if message]
        try:
            self.ids = self._format.prompt(Chat(self.chat.messages + given, self.chat.tools), self.prompt.location)
        except UserError as error:  # the template refuses this chat; the caller decides whether to go on
            self.failure = str(error)
            return
        self.max_tokens = max(0, min(self._limits.new_tokens, self._limits.length - len(self.ids)))
        if self.max_tokens:
            self.chat.messages.extend(given)


def prompt_length(document: Document) -> int:
    """The tokens before its first answer or, for plain text, its first tokens."""
    answer = int(document.targets.argmax())
    return answer if answer > 1 else min(_PLAIN_PROMPT_TOKENS, len(document.ids) // 2)


def held_out_prompts(dataset: Dataset[TextExample]) -> Iterator[list[int]]:
    for position in range(len(dataset)):
        document = dataset[position].documents[0]
        yield document.ids[: prompt_length(document)].tolist()

"""Recognises a record's format by the names of its fields, and reads it as samples."""

import re
from collections.abc import Iterable
from itertools import compress
from typing import Any, NamedTuple

from harness.data.config import TextConfig
from harness.data.text.messages import OF_A_MESSAGE, holds_messages, read_history, read_messages, read_tools
from harness.data.text.records import (
    BrokenRecord,
    Chat,
    Completion,
    Message,
    Sample,
    Text,
    Tokens,
    as_text,
    parse_if_string,
    preview,
    shared_length,
    wrong_type,
)
from harness.data.text.transcripts import is_transcript, split_pair
from harness.errors import nearest

IGNORE_INDEX = -100
WITHOUT = "without "  # before a role, in the note on a record that lacks the optional field named for it

# The recognised names of each field, in order of preference.
_NAMES = {
    "text": ("text", "content", "document"),
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt"),
    "prompt": ("instruction", "prompt", "question", "query", "problem", "input", "inputs"),
    "context": ("input", "context"),
    "second_context": ("context",),
    "question": ("question", "query", "problem"),
    "history": ("history",),
    "completion": ("completion", "output", "response", "solution", "answer", "target", "targets"),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
    "is_good": ("kto_tag", "label"),
    "tools": ("tools", "functions"),
    "input_ids": ("input_ids",),
    "labels": ("labels",),
    "loss_mask": ("loss_mask", "assistant_masks", "completion_mask"),
    "attention_mask": ("attention_mask",),
}
_AROUND_A_PROMPT = ("context", "second_context", "question", "history", "system", "tools")
# Each format's required fields, then its optional ones. The first format that fits is taken.
_FORMATS = {
    "tokens": (("input_ids",), ("labels", "loss_mask", "attention_mask")),
    "preference": (("chosen", "rejected"), ("messages", "prompt", "completion", *_AROUND_A_PROMPT)),
    "messages": (("messages",), ("system", "tools", "is_good", "completion")),
    "prompt_completion": (("prompt", "completion"), ("is_good", *_AROUND_A_PROMPT)),
    "text": (("text",), ()),
}
_DIALECTS = {("messages", "conversations"): "sharegpt", ("prompt_completion", "instruction"): "alpaca"}
_USUAL_PARTNERS = {"instruction": "output", "output": "instruction", "question": "answer", "answer": "question"}
_MAY_BE_ABSENT = {"system", "context", "tools"}
_MEDIA_FIELD = re.compile(r"(image|img|video|audio)s?(_(url|path|file)s?)?")
_OUR_OWN = ("regenerated",)  # where `harness regenerate` records an answer's origin

FieldMap = dict[str, str]  # from a field's role to its key in the record


class ParsedRecord(NamedTuple):
    format: str
    samples: tuple[Sample, ...]  # one, the two of a pair, or none for an answer that is marked as bad
    unread: Iterable[str] = ()  # fields that hold something
    notes: Iterable[str] = ()


class _RecordFields:
    """A record's fields by role. It remembers which were read."""

    def __init__(self, values: dict[str, Any], keys: FieldMap) -> None:
        self.values, self.keys = values, keys
        self.read = set(_OUR_OWN)
        self.nested_keys: list[str] = []
        self.notes: list[str] = []

    def __contains__(self, role: str) -> bool:
        return role in self.keys

    def peek(self, role: str) -> Any:
        return self.values[self.keys[role]]

    def unnest(self, role: str) -> None:
        """Makes fields of the keys of an object, such as `input.messages` in OpenAI's preference format."""
        nested, outer = self.take(role)
        inner = {f"{outer}.{key}": value for key, value in nested.items() if value is not None}
        roles = {name: f"{outer}.{name}" for name in ("messages", "system", "tools") if nested.get(name)}
        self.values = self.values | inner
        self.keys = {name: key for name, key in self.keys.items() if name != role} | roles
        self.nested_keys += inner

    def take(self, role: str) -> tuple[Any, str]:
        """The value, and its key for messages."""
        self.read.add(self.keys[role])
        return self.peek(role), self.keys[role]


class FormatReader:
    def __init__(self, config: TextConfig, *, pairs: bool) -> None:
        self._named = {role: _normalise_key(name) for role, name in config.fields.named().items()}
        self._ignored = set(map(_normalise_key, config.ignore_fields or ()))
        self._formats = {name: roles for name, roles in _FORMATS.items() if config.format in ("auto", name)}
        self._pairs, self._refuses_media = pairs, config.ignore_fields is not None
        self._last_keys: list[str] | None = None
        self._last_match: tuple[str, FieldMap, list[str]] | None = None

    @property
    def naming_hint(self) -> str:
        if self._pairs:
            return "data.fields.chosen and data.fields.rejected, and any prompt with data.fields.prompt"
        return "data.fields.prompt and data.fields.completion, or with data.fields.messages or data.fields.text"

    def recognises(self, keys: list[str]) -> bool:
        return self._match(keys) is not None

    def read(self, values: Any) -> ParsedRecord:
        if isinstance(values, Text):
            if not (self._pairs or self._named.keys() - {"text"}) and "text" in self._formats:
                return ParsedRecord("text", (values,))
            values = {"text": values.text}
        if isinstance(values, str):
            values = {"text": values}
        if not isinstance(values, dict):
            raise BrokenRecord(f'a record must be an object such as {{"text": "..."}}, not {preview(values)}.')
        keys = [key for key, value in values.items() if value is not None]
        if keys != self._last_keys:
            self._last_keys, self._last_match = keys, self._match(keys)
        if self._last_match is None:
            raise BrokenRecord(self._unknown_format_message(keys))
        name, field_map, wanted = self._last_match
        dialect = _DIALECTS.get((name, _normalise_key(field_map[_FORMATS[name][0][0]])), name)
        if self._pairs and name != "preference":
            raise BrokenRecord(
                f"this loss needs preference pairs, but the record is in the {dialect} format. Use data with "
                "the fields 'chosen' and 'rejected', or set data.fields.chosen and data.fields.rejected."
            )
        record = _RecordFields(values, field_map)
        record.notes += [WITHOUT + role for role in self._named if role not in field_map]
        if "is_good" in record and _is_marked_bad(record):
            return ParsedRecord(dialect, (), notes=record.notes)
        if "prompt" in record and isinstance(prompt := record.peek("prompt"), dict) and prompt.get("messages"):
            record.unnest("prompt")
        samples = self._samples(name, record)
        unread = [
            key
            for key in wanted + record.nested_keys
            if key not in record.read and record.values[key] not in ("", [], {})
        ]
        return ParsedRecord(dialect, samples, unread, record.notes)

    def refuse_media(self, record_format: str, unread: Iterable[str]) -> None:
        """An answer about a picture must not be learnt without it. Plain text may be."""
        for field in sorted(unread) if self._refuses_media and record_format != "text" else ():
            name = field.removesuffix(OF_A_MESSAGE)
            if _MEDIA_FIELD.fullmatch(_normalise_key(name)):
                raise BrokenRecord(
                    f"field {name!r} holds pictures or sound, and only text is read. Remove such records, "
                    f"or set 'data.ignore_fields=[{name}]' to use their text alone."
                )

    def ignores(self, field: str) -> bool:
        return _normalise_key(field.removesuffix(OF_A_MESSAGE)) in self._ignored

    def _samples(self, name: str, record: _RecordFields) -> tuple[Sample, ...]:
        if name == "text":
            return (Text(as_text(*record.take("text"))),)
        if name == "tokens":
            return (_tokens(record),)
        if name == "messages":
            messages = read_messages(*record.take("messages"))
            if "completion" in record and messages and messages[-1]["role"] != "assistant":
                return (_prompt_and_answer(record, "completion"),)
            return (_chat(record, messages),)
        has_prompt = "prompt" in record or "messages" in record
        if not self._pairs and has_prompt and "completion" in record and "chosen" not in self._named:
            return (_prompt_and_answer(record, "completion", trains_history=True),)
        pair = _pair(record)
        if self._pairs:
            return pair
        record.read.discard(record.keys["rejected"])
        return pair[:1]

    def _field_map(self, keys: Iterable[str]) -> FieldMap:
        free = {_normalise_key(key): key for key in keys}
        field_map = {role: free[name] for role, name in self._named.items() if name in free}
        free = {name: key for name, key in free.items() if key not in field_map.values() and name not in self._ignored}
        for role, names in _NAMES.items():
            is_chosen = role in self._named or (role == "question" and "prompt" in self._named)
            if not is_chosen and (name := next((name for name in names if name in free), None)):
                field_map[role] = free.pop(name)
        return field_map

    def _match(self, keys: list[str]) -> tuple[str, FieldMap, list[str]] | None:
        """The format, its fields, and all keys that data.ignore_fields does not name."""
        field_map = self._field_map(keys)
        if self._named.keys() - _MAY_BE_ABSENT <= field_map.keys():
            for name, (required, optional) in self._formats.items():
                roles = {*required, *optional}
                if field_map.keys() >= set(required) and self._named.keys() <= roles:
                    wanted = [key for key in keys if not self.ignores(key)]
                    return name, {role: key for role, key in field_map.items() if role in roles}, wanted
        return None

    def _unknown_format_message(self, keys: list[str]) -> str:
        field_map = self._field_map(keys)
        present = ", ".join(repr(key[:40]) for key in keys[:20]) or "no field"
        for role, name in self._named.items():
            if role not in field_map and role not in _MAY_BE_ABSENT:
                suggestion = f" Did you mean {nearest(name, keys[:100])!r}?" if keys else ""
                missing = f"field {name!r} (data.fields.{role}) is missing or empty"
                return f"{missing}; the record has {present}.{suggestion}"
        if len(self._formats) == 1:
            ((name, (required, _)),) = self._formats.items()
            fields = " and ".join(f"data.fields.{role}" for role in required)
            return f"the record has {present}, which does not fit data.format={name}. Name its fields with {fields}."
        for roles in (("chosen", "rejected"), *[("prompt", "completion")] * (not self._pairs)):
            for role, other in (roles, roles[::-1]):
                if role in field_map and other not in field_map:
                    usual = _USUAL_PARTNERS.get(_normalise_key(field_map[role]), other)
                    return (
                        f"field {usual!r} is missing or empty; the record has {present}. "
                        f"Add it, or name it with data.fields.{other}."
                    )
        return f"the record has {present}, which fits no known format. Name your fields with {self.naming_hint}."


def _normalise_key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _is_marked_bad(record: _RecordFields) -> bool:
    """As in KTO's data. A label of 0 or 1 may be a class, so it counts only in KTO's own layouts."""
    label = str(record.peek("is_good")).strip().lower().removesuffix(".0")
    is_kto = {"kto_tag", "completion"} & set(map(_normalise_key, record.keys.values()))
    if label not in ("true", "false", *(("0", "1") if is_kto else ())):
        return False
    record.take("is_good")
    return label in ("false", "0")


def _chat(record: _RecordFields, messages: list[Message]) -> Chat:
    if "system" in record:
        system = as_text(record.peek("system"), record.keys["system"])
        if system and not any(message["role"] == "system" for message in messages[:1]):
            messages = [{"role": "system", "content": system}, *messages]
        if messages and messages[0]["content"] == system:
            record.take("system")
    return Chat(messages, read_tools(*record.take("tools")) if "tools" in record else None)


def _turns(value: Any, field: str, role: str) -> list[Message]:
    return read_messages(value, field) if holds_messages(value) else [{"role": role, "content": as_text(value, field)}]


def _question(record: _RecordFields) -> str:
    """The prompt's text, then any context, then a question that it does not hold already."""
    text = as_text(*record.take("prompt"))
    for role in ("second_context", "context", "question"):
        more = as_text(*record.take(role)) if role in record else ""
        is_held = more.strip() == text.strip() or (len(more.split()) > 2 and more.strip() in text)  # not by chance
        if more.strip() and (role == "context" or not is_held):
            text += f"\n\n{more}"
    return text


def _prompt_and_answer(record: _RecordFields, answer_role: str, *, trains_history: bool = False) -> Sample:
    """The record's prompt and one of its answers. Replies within the prompt are no targets."""
    value, prompt_key = record.take("messages" if "messages" in record else "prompt")
    is_text = "messages" not in record and not holds_messages(value)
    prompt = [{"role": "user", "content": _question(record)}] if is_text else read_messages(value, prompt_key)
    answer = _turns(*record.take(answer_role), "assistant")
    if answer[: len(prompt)] == prompt:
        answer = answer[len(prompt) :]
    history = read_history(*record.take("history")) if "history" in record else []
    chat = _chat(record, (history if trains_history else _without_targets(history)) + _without_targets(prompt) + answer)
    if not is_text or holds_messages(record.peek(answer_role)) or len(chat.messages) != 2 or chat.tools:
        return chat
    question, reply = prompt[0]["content"], answer[0]["content"]
    # A field called "prompt" is continued verbatim; after a question or an instruction, a newline is added.
    joined_as_is = _normalise_key(prompt_key) == "prompt" or question[-1:].isspace() or reply[:1].isspace()
    return Completion(question if joined_as_is else f"{question}\n", reply, chat)


def _without_targets(messages: list[Message]) -> list[Message]:
    return [{**message, "weight": 0} if message["role"] == "assistant" else message for message in messages]


def _pair(record: _RecordFields) -> tuple[Sample, ...]:
    given = record.take("chosen"), record.take("rejected")
    names = " and ".join(repr(key) for _, key in given)
    has_prompt = "prompt" in record or "messages" in record
    if all(holds_messages(value) for value, _ in given):
        sides = [read_messages(*side) for side in given]
        holds_prompt = all(side and side[0]["role"] in ("system", "user") for side in sides)
        if holds_prompt or not has_prompt:
            shared = shared_length(sides[0][:-1], sides[1][:-1])  # each side keeps at least its last message
            if not shared:
                raise BrokenRecord(f"fields {names} do not start with the same prompt. Add one.")
            if "prompt" in record and any(message["content"] == record.peek("prompt") for message in sides[0]):
                record.take("prompt")
            return tuple(_chat(record, _without_targets(side[:shared]) + side[shared:]) for side in sides)
    texts = [value for value, _ in given if isinstance(value, str)]
    prompt = record.peek("prompt") if "prompt" in record and isinstance(record.peek("prompt"), str) else ""
    if has_prompt and not (
        prompt and len(texts) == 2 and all(prompt.strip() in text and is_transcript(text) for text in texts)
    ):
        record.notes += ["prompt repeated"] * bool(prompt and texts and all(text.startswith(prompt) for text in texts))
        return _prompt_and_answer(record, "chosen"), _prompt_and_answer(record, "rejected")
    if prompt:
        record.take("prompt")
    pair, notes = split_pair(*(as_text(*side) for side in given))
    if pair is None:
        raise BrokenRecord(
            f"the record has no 'prompt', and fields {names} do not start alike. "
            "Add a prompt, or name it with data.fields.prompt."
        )
    record.notes += notes
    return pair


def _tokens(record: _RecordFields) -> Tokens:
    ids = _integers(*record.take("input_ids"))
    targets = [True] * len(ids)
    if "labels" in record:
        labels = _integers(*record.take("labels"), len(ids))
        targets = [label != IGNORE_INDEX for label in labels]
        if any(label not in (token, IGNORE_INDEX) for token, label in zip(ids, labels, strict=True)):
            key = record.keys["labels"]
            raise BrokenRecord(f"field {key!r} must repeat each input id or be -100. Do not shift the labels.")
    if "loss_mask" in record:
        kept = _mask(*record.take("loss_mask"), len(ids))
        targets = [target and keep for target, keep in zip(targets, kept, strict=True)]
    if "attention_mask" not in record:
        return Tokens(ids, targets)
    real = _mask(*record.take("attention_mask"), len(ids))
    return Tokens(list(compress(ids, real)), list(compress(targets, real)))


def _integers(value: Any, key: str, length: int | None = None) -> list[int]:
    values = parse_if_string(value, key)
    if not (isinstance(values, list) and all(isinstance(value, int) for value in values)):
        raise wrong_type(key, "a list of integers", values)
    if length is not None and len(values) != length:
        raise BrokenRecord(f"field {key!r} has {len(values)} entries for {length} input ids. Give one for each.")
    return values


def _mask(value: Any, key: str, length: int) -> list[bool]:
    values = _integers(value, key, length)
    if not set(values) <= {0, 1}:
        raise wrong_type(key, "a list of 0 and 1", values)
    return [bool(value) for value in values]

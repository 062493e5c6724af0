"""Recognises a record's format by the names of its fields, and reads it as samples."""

import re
from collections.abc import Iterable
from itertools import compress
from typing import Any

from harness.data.config import Fields
from harness.data.text.chat import shared_length
from harness.data.text.messages import read_messages, read_tools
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
    wrong_type,
)
from harness.errors import nearest

IGNORE_INDEX = -100

# The recognised names of each field, in order of preference.
_NAMES = {
    "text": ("text", "content", "document"),
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt"),
    "prompt": ("instruction", "prompt", "question", "query", "problem", "input", "inputs"),
    "context": ("input", "context"),
    "completion": ("completion", "output", "response", "solution", "answer", "target", "targets"),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
    "tools": ("tools", "functions"),
    "input_ids": ("input_ids",),
    "labels": ("labels",),
    "loss_mask": ("loss_mask", "assistant_masks", "completion_mask"),
}
# Each format's required fields, then its optional ones. The first format that fits is taken.
_FORMATS = {
    "tokens": (("input_ids",), ("labels", "loss_mask")),
    "preference": (("chosen", "rejected"), ("messages", "prompt", "context", "completion", "system", "tools")),
    "messages": (("messages",), ("system", "tools")),
    "prompt_completion": (("prompt", "completion"), ("context", "system", "tools")),
    "text": (("text",), ()),
}
_DIALECTS = {("messages", "conversations"): "sharegpt", ("prompt_completion", "instruction"): "alpaca"}
_USUAL_PARTNERS = {"instruction": "output", "output": "instruction", "question": "answer", "answer": "question"}
_MAY_BE_ABSENT = {"system", "context", "tools"}

FieldMap = dict[str, str]  # from the name of a field in data.fields to its key in the record


class FormatReader:
    def __init__(self, fields: Fields, *, pairs: bool) -> None:
        self._named = {role: _normalise_key(name) for role, name in fields.named().items()}
        self._pairs = pairs
        self._last_keys: list[str] | None = None
        self._last_match: tuple[str, FieldMap] | None = None

    def recognises(self, keys: list[str]) -> bool:
        return self._match(keys) is not None

    def read(self, record: Any) -> tuple[str, tuple[Sample, ...]]:
        """The format's name, and one sample or the two of a pair."""
        if isinstance(record, Text):
            if not (self._pairs or self._named.keys() - {"text"}):
                return "text", (record,)
            record = {"text": record.text}
        if isinstance(record, str):
            record = {"text": record}
        if not isinstance(record, dict):
            raise BrokenRecord(f'a record must be an object such as {{"text": "..."}}, not {preview(record)}.')
        keys = [key for key, value in record.items() if value is not None]
        if keys != self._last_keys:
            self._last_keys, self._last_match = keys, self._match(keys)
        if self._last_match is None:
            raise BrokenRecord(self._unknown_format_message(keys))
        name, field_map = self._last_match
        dialect = _DIALECTS.get((name, _normalise_key(field_map[_FORMATS[name][0][0]])), name)
        if self._pairs and name != "preference":
            raise BrokenRecord(
                f"this loss needs preference pairs, but the record is in the {dialect} format. Use data with "
                "the fields 'chosen' and 'rejected', or set data.fields.chosen and data.fields.rejected."
            )
        return dialect, self._samples(name, record, field_map)

    def _samples(self, name: str, record: dict[str, Any], field_map: FieldMap) -> tuple[Sample, ...]:
        if name == "text":
            return (Text(as_text(record[field_map["text"]], field_map["text"])),)
        if name == "tokens":
            return (_tokens(record, field_map),)
        if name == "messages":
            return (_chat(record, field_map, read_messages(record[field_map["messages"]], field_map["messages"])),)
        has_prompt = "prompt" in field_map or "messages" in field_map
        if not self._pairs and has_prompt and "completion" in field_map and "chosen" not in self._named:
            return (_prompt_and_answer(record, field_map, "completion"),)
        pair = _pair(record, field_map)
        return pair if self._pairs else pair[:1]

    def _field_map(self, keys: Iterable[str]) -> FieldMap:
        free = {_normalise_key(key): key for key in keys}
        field_map = {role: free[name] for role, name in self._named.items() if name in free}
        free = {name: key for name, key in free.items() if key not in field_map.values()}
        for role, names in _NAMES.items():
            if role not in self._named and (name := next((name for name in names if name in free), None)):
                field_map[role] = free.pop(name)
        return field_map

    def _match(self, keys: list[str]) -> tuple[str, FieldMap] | None:
        field_map = self._field_map(keys)
        if self._named.keys() - _MAY_BE_ABSENT <= field_map.keys():
            for name, (required, optional) in _FORMATS.items():
                roles = {*required, *optional}
                if field_map.keys() >= set(required) and self._named.keys() <= roles:
                    return name, {role: key for role, key in field_map.items() if role in roles}
        return None

    def _unknown_format_message(self, keys: list[str]) -> str:
        field_map = self._field_map(keys)
        present = ", ".join(repr(key[:40]) for key in keys[:20]) or "no field"
        for role, name in self._named.items():
            if role not in field_map and role not in _MAY_BE_ABSENT:
                suggestion = f" Did you mean {nearest(name, keys[:100])!r}?" if keys else ""
                missing = f"field {name!r} (data.fields.{role}) is missing or empty"
                return f"{missing}; the record has {present}.{suggestion}"
        for roles in (("chosen", "rejected"), ("prompt", "completion")):
            for role, other in (roles, roles[::-1]):
                if role in field_map and other not in field_map:
                    usual = _USUAL_PARTNERS.get(_normalise_key(field_map[role]), other)
                    return (
                        f"field {usual!r} is missing or empty; the record has {present}. "
                        f"Add it, or name it with data.fields.{other}."
                    )
        return (
            f"the record has {present}, which fits no known format (such as 'text' or 'messages'). Name your "
            "fields with data.fields.prompt and data.fields.completion, or with data.fields.text."
        )


def _normalise_key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _chat(record: dict[str, Any], field_map: FieldMap, messages: list[Message]) -> Chat:
    has_system = any(message["role"] == "system" for message in messages[:1])
    if not has_system and (key := field_map.get("system")) and (system := as_text(record[key], key)):
        messages = [{"role": "system", "content": system}, *messages]
    return Chat(messages, read_tools(record[key], key) if (key := field_map.get("tools")) else None)


def _is_chat(value: Any) -> bool:
    """Whether a field holds messages, possibly as a JSON string, as in a CSV cell."""
    return isinstance(value, (list, dict)) or bool(re.match(r'\[\s*\{\s*"(role|from)"', str(value)))


def _turns(value: Any, field: str, role: str) -> list[Message]:
    if _is_chat(value):
        return read_messages(value, field)
    return [{"role": role, "content": as_text(value, field)}]


def _prompt_and_answer(record: dict[str, Any], field_map: FieldMap, answer_role: str) -> Sample:
    """The record's prompt and one of its answers, of which only the answer is a target."""
    prompt_key, answer_key = field_map.get("messages") or field_map["prompt"], field_map[answer_role]
    value = record[prompt_key]
    if isinstance(value, dict) and "messages" in value:  # OpenAI's preference format
        record, field_map = {**record, "tools": value.get("tools")}, {**field_map, "tools": "tools"}
        value, prompt_key = value["messages"], f"{prompt_key}.messages"
    prompt = read_messages(value, prompt_key) if "messages" in field_map else _turns(value, prompt_key, "user")
    is_text = "messages" not in field_map and not _is_chat(value)
    if is_text and (key := field_map.get("context")) and (context := as_text(record[key], key)).strip():
        prompt[0]["content"] += f"\n\n{context}"
    answer = _turns(record[answer_key], answer_key, "assistant")
    if answer[: len(prompt)] == prompt:
        answer = answer[len(prompt) :]
    chat = _chat(record, field_map, _without_targets(prompt) + answer)
    if not is_text or _is_chat(record[answer_key]) or len(chat.messages) != 2 or chat.tools:
        return chat
    question, reply = prompt[0]["content"], answer[0]["content"]
    # A field called "prompt" is continued verbatim; after a question or an instruction, a newline is added.
    joined_as_is = _normalise_key(prompt_key) == "prompt" or question[-1:].isspace() or reply[:1].isspace()
    return Completion(question if joined_as_is else f"{question}\n", reply, chat)


def _without_targets(messages: list[Message]) -> list[Message]:
    return [{**message, "weight": 0} if message["role"] == "assistant" else message for message in messages]


def _pair(record: dict[str, Any], field_map: FieldMap) -> tuple[Sample, ...]:
    keys = field_map["chosen"], field_map["rejected"]
    has_prompt = "prompt" in field_map or "messages" in field_map
    if all(_is_chat(record[key]) for key in keys):
        sides = [read_messages(record[key], key) for key in keys]
        holds_prompt = all(side and side[0]["role"] in ("system", "user") for side in sides)
        if holds_prompt or not has_prompt:
            shared = shared_length(sides[0][:-1], sides[1][:-1])  # each side keeps at least its last message
            if not shared:
                raise BrokenRecord(f"fields {keys[0]!r} and {keys[1]!r} do not start with the same prompt. Add one.")
            return tuple(_chat(record, field_map, _without_targets(side[:shared]) + side[shared:]) for side in sides)
    if has_prompt:
        return _prompt_and_answer(record, field_map, "chosen"), _prompt_and_answer(record, field_map, "rejected")
    texts = [as_text(record[key], key) for key in keys]
    shared = _shared_words(*texts)
    if not shared:
        raise BrokenRecord(
            f"the record has no 'prompt', and fields {keys[0]!r} and {keys[1]!r} do not start alike. "
            "Add a prompt, or name it with data.fields.prompt."
        )
    return tuple(Completion(text[:shared], text[shared:]) for text in texts)


def _shared_words(chosen: str, rejected: str) -> int:
    """The length of the common prefix, cut back to a word boundary: 0 for "blue" and "black"."""
    shared = chosen[: shared_length(chosen, rejected)]
    if not any(character.isspace() for character in shared):
        return len(shared) if not shared.isascii() else 0  # a script that is written without spaces
    return len(shared.rstrip() if shared[-1].isspace() else "".join(shared.rsplit(maxsplit=1)[:-1]))


def _tokens(record: dict[str, Any], field_map: FieldMap) -> Tokens:
    ids = _integers(record, field_map["input_ids"])
    targets = [True] * len(ids)
    if key := field_map.get("labels"):
        labels = _integers(record, key, len(ids))
        targets = [label != IGNORE_INDEX for label in labels]
        if any(label not in (token, IGNORE_INDEX) for token, label in zip(ids, labels, strict=True)):
            raise BrokenRecord(f"field {key!r} must repeat each input id or be -100. Do not shift the labels.")
    if key := field_map.get("loss_mask"):
        targets = [target and kept for target, kept in zip(targets, _mask(record, key, len(ids)), strict=True)]
    if record.get("attention_mask") is None:
        return Tokens(ids, targets)
    real = _mask(record, "attention_mask", len(ids))
    return Tokens(list(compress(ids, real)), list(compress(targets, real)))


def _integers(record: dict[str, Any], key: str, length: int | None = None) -> list[int]:
    values = parse_if_string(record[key], key)
    if not (isinstance(values, list) and all(isinstance(value, int) for value in values)):
        raise wrong_type(key, "a list of integers", values)
    if length is not None and len(values) != length:
        raise BrokenRecord(f"field {key!r} has {len(values)} entries for {length} input ids. Give one for each.")
    return values


def _mask(record: dict[str, Any], key: str, length: int) -> list[bool]:
    values = _integers(record, key, length)
    if not set(values) <= {0, 1}:
        raise wrong_type(key, "a list of 0 and 1", values)
    return [bool(value) for value in values]

"""Joins a chat's turns into training sequences, and counts what the template keeps from being trained."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.data.text.messages import KNOWN_KEYS, OF_A_MESSAGE, REASONING_KEYS, is_target, reasoning_field
from harness.data.text.records import BrokenRecord, Chat, Message
from harness.data.text.template import ChatTemplate
from harness.data.text.turns import CLOSE, OPEN, ReplyText, Turn, render_turn

_Text = tuple[int, str]  # one of a chat's texts: its message's position, and its kind

_MAX_SHAPES = 4096
_KINDS = {"system": "system messages", "user": "user messages", "tool": "tool results", "assistant": "reply text"}


class Rendered(NamedTuple):
    text: str
    spans: list[tuple[int, int]] | None  # the characters that are targets, as (start, end); None for all tokens


@dataclass
class ChatReport:
    """What became of one record."""

    notes: set[str] = field(default_factory=set)
    left_out: set[str] = field(default_factory=set)  # kinds of text
    unread: set[str] = field(default_factory=set)  # fields
    untrained: Counter[str] = field(default_factory=Counter)  # replies, by reason
    stops: set[str] = field(default_factory=set)  # the stop tokens that are targets


class _MessageShape(NamedTuple):
    role: str
    has_text: bool
    reasoning: str  # its key, "content" if it is inline, or empty
    calls: int
    is_target: bool
    cut_off: bool


class _ShapeFindings(NamedTuple):
    """What the template does to any chat of one shape."""

    unusable: dict[int, str]  # why a reply cannot be trained, by its position
    left_out: set[str]  # kinds of text


class ChatRenderer:
    def __init__(self, template: ChatTemplate, *, split: bool, max_chars: int) -> None:
        """With `split`, turns that cannot share a sequence get their own. No sequence of `max_chars` can fit."""
        self._template, self._split, self._max_chars = template, split, max_chars
        self._by_shape: dict[object, _ShapeFindings | None] = {}
        self._rendered_keys: dict[tuple[str, str], bool] = {}

    def sequences(self, chat: Chat, report: ChatReport) -> list[Rendered]:
        turns = dict(self._turns(chat, self._max_chars))
        if not turns:
            return [Rendered("", [])]
        if findings := self._findings(tuple(map(_shape, chat.messages[: max(turns) + 1])), bool(chat.tools)):
            report.left_out |= findings.left_out
            for position, reason in findings.unusable.items():
                report.untrained[reason] += 1
                del turns[position]
        else:
            report.notes.add("unchecked")
        groups = _groups(turns)
        if len(groups) > 1 and not self._split:
            report.untrained["rewritten"] += len(turns) - len(groups[-1])
            groups = groups[-1:]
        self._describe(chat, {position: turns[position] for group in groups for position in group}, report)
        return [_sequence([turns[position] for position in group]) for group in groups] or [Rendered("", [])]

    def _turns(self, chat: Chat, max_chars: float) -> Iterator[tuple[int, Turn]]:
        for position, message in enumerate(chat.messages):
            if is_target(message):
                turn = render_turn(self._template, Chat(chat.messages[:position], chat.tools), message)
                yield position, turn
                if len(turn.context) > max_chars:
                    return

    def _describe(self, chat: Chat, trained: dict[int, Turn], report: ChatReport) -> None:
        template = self._template
        if template.is_plain:
            report.notes.add("no template")
        elif any(template.headers.search(message["content"]) for message in chat.messages):
            report.notes.add("templated twice")
        if trained and chat.messages[-1]["role"] != "assistant":
            report.notes.add("unanswered")
        for message in chat.messages:
            for key in message.keys() - KNOWN_KEYS:
                if message[key] and not self._is_rendered(key, message, chat):
                    report.unread.add(key + OF_A_MESSAGE)
            for key in message.keys() & REASONING_KEYS:
                is_second = message[key] not in reasoning_field(message)  # servers often give one text under two names
                is_misplaced = message[key] and message["role"] != "assistant"
                if is_second or (is_misplaced and not self._is_rendered(key, message, chat)):
                    report.unread.add(key + OF_A_MESSAGE)
        for position, turn in trained.items():
            reply = chat.messages[position]
            answer = ReplyText.of(reply, is_open=turn.context.rstrip().endswith(OPEN)).answer.strip()
            if answer not in turn.target:  # some templates act on what the text says
                report.left_out.add(_kind_of_text("assistant", "tool_calls" in reply))
            if not (reply["content"].strip() or "tool_calls" in reply or turn.stop is None):
                report.notes.add("empty replies")
            if turn.stop is not None:
                report.stops.add(turn.stop)

    def _is_rendered(self, key: str, message: Message, chat: Chat) -> bool:
        """Whether the template reads this further key of a message. The first such message stands for its role."""
        if key not in self._template.source and key not in REASONING_KEYS:  # those are renamed to the template's own
            return False
        if (message["role"], key) not in self._rendered_keys:
            bare = {name: value for name, value in message.items() if name != key}
            without = Chat([bare if each is message else each for each in chat.messages], chat.tools)
            try:
                differs = self._template.render(without) != self._template.render(chat)
            except BrokenRecord:  # it needs the key
                differs = True
            self._rendered_keys[message["role"], key] = differs
        return self._rendered_keys[message["role"], key]

    def _findings(self, shapes: tuple[_MessageShape, ...], has_tools: bool) -> _ShapeFindings | None:
        if (shapes, has_tools) not in self._by_shape:
            if len(self._by_shape) == _MAX_SHAPES:
                self._by_shape.clear()
            self._by_shape[shapes, has_tools] = self._examine(*_marked_chat(shapes, has_tools))
        return self._by_shape[shapes, has_tools]

    def _examine(self, marked: Chat, markers: dict[_Text, str]) -> _ShapeFindings | None:
        """Finds where each turn shows each text.

        Searching for the real texts would miss an escaped one and find a short one by chance, so a chat of the same
        shape is rendered with a marker for each. Shapes repeat, which makes this nearly free.
        """
        try:
            turns = dict(self._turns(marked, math.inf))
        except BrokenRecord:  # it accepts only certain texts, such as JSON from a tool
            return None
        unusable, never_shown, not_written = {}, set(markers), set[_Text]()
        for position, turn in turns.items():
            context, target = ({text for text, marker in markers.items() if marker in part} for part in turn[:2])
            own = {text for text in markers if text[0] == position}
            never_shown -= context | target
            not_written |= own - target
            if reason := _why_unusable(position, own, target):
                unusable[position] = reason
        return _ShapeFindings(unusable, {kind for _, kind in never_shown | not_written})


def _kind_of_text(role: str, has_calls: bool) -> str:
    return "text beside tool calls" if has_calls else _KINDS[role]


def _why_unusable(position: int, own: set[_Text], target: set[_Text]) -> str | None:
    if target - own:
        return "mixed"
    essential = own - {(position, "reasoning")} or own  # reasoning alone would teach the model to give no answer
    return "emptied" if essential and not essential & target else None


def _groups(turns: dict[int, Turn]) -> list[list[int]]:
    """Turns can share a sequence if each one's context and target begin the context of the last."""
    groups: list[list[int]] = []
    while turns:
        last = max(turns)
        context = turns[last].context
        groups.append(
            [at for at, turn in turns.items() if at == last or context.startswith(turn.context + turn.target)]
        )
        turns = {at: turn for at, turn in turns.items() if at not in groups[-1]}
    return groups[::-1]


def _sequence(turns: list[Turn]) -> Rendered:
    spans = [(len(turn.context), len(turn.context) + len(turn.target)) for turn in turns]
    return Rendered(turns[-1].context + turns[-1].target + turns[-1].after, spans)


def _shape(message: Message) -> _MessageShape:
    text = ReplyText.of(message) if message["role"] == "assistant" else ReplyText("", message["content"])
    key = "content" if text.inline else next((key for key in REASONING_KEYS if message.get(key)), "")
    calls, cut_off = len(message.get("tool_calls", ())), bool(message.get("cut_off"))
    return _MessageShape(
        message["role"], bool(text.answer.strip()), key if text.reasoning else "", calls, is_target(message), cut_off
    )


def _marked_chat(shapes: tuple[_MessageShape, ...], has_tools: bool) -> tuple[Chat, dict[_Text, str]]:
    markers: dict[_Text, str] = {}

    def marker(position: int, kind: str) -> str:
        return markers.setdefault((position, kind), f"lockstep{len(markers)}x")

    messages, unanswered = list[Message](), list[str]()
    for at, shape in enumerate(shapes):
        kind = _kind_of_text(shape.role, shape.calls > 0)
        message: Message = {"role": shape.role, "content": marker(at, kind) if shape.has_text else ""}
        if shape.reasoning == "content":
            message["content"] = f"{OPEN}{marker(at, 'reasoning')}{CLOSE}{message['content']}"
        elif shape.reasoning:
            message[shape.reasoning] = marker(at, "reasoning")
        if shape.calls:
            unanswered = [f"c{at:04}{number:04}" for number in range(shape.calls)]
            message["tool_calls"] = [
                {"id": name, "type": "function", "function": {"name": marker(at, kind), "arguments": {}}}
                for name, kind in zip(unanswered, ["tool calls", *["parallel tool calls"] * shape.calls], strict=False)
            ]
        if shape.role == "tool":
            message["tool_call_id"] = unanswered.pop(0) if unanswered else "c00000000"
        messages.append(message | {"weight": int(shape.is_target), "cut_off": shape.cut_off})
    if not has_tools:
        return Chat(messages), markers
    schema = {
        "name": marker(-1, "tool definitions"),
        "description": "d",
        "parameters": {"type": "object", "properties": {}},
    }
    return Chat(messages, [{"type": "function", "function": schema}]), markers

"""Renders a chat, and finds the characters that the assistant wrote, under any chat template.

A reply is the text that rendering the chat through that turn adds to rendering its generation prompt. This needs no
`{% generation %}` tags, and works for templates that rewrite earlier turns.
"""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from harness.data.text.records import BrokenRecord, Chat, Message

_MARKER = "lockstepprobe"
_USER, _REPLY = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}


def _tool_chat(call: str = "f", result: str = "r", tool: str = "f") -> Chat:
    identifier = "call00001"  # Mistral's templates insist on nine letters and digits
    calls = [{"id": identifier, "type": "function", "function": {"name": call, "arguments": {}}}]
    schema = {"name": tool, "description": "d", "parameters": {"type": "object", "properties": {}}}
    messages: list[Message] = [
        _USER,
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "tool_call_id": identifier, "content": result},
        _REPLY,
    ]
    return Chat(messages, [{"type": "function", "function": schema}])


# For each kind of content that a template may silently drop, a chat with the marker in that content.
_PROBES = {
    "system messages": Chat([{"role": "system", "content": _MARKER}, _USER, _REPLY]),
    "reasoning": Chat([_USER, {**_REPLY, "reasoning_content": _MARKER}]),
    "tool definitions": _tool_chat(tool=_MARKER),
    "tool calls": _tool_chat(call=_MARKER),
    "tool results": _tool_chat(result=_MARKER),
}


class Rendered(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # the characters that are targets, as (start, end)


class ChatTemplate:
    def __init__(self, tokenizer: Any, arguments: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._arguments = arguments

    def sequences(self, chat: Chat) -> Iterator[Rendered]:
        """Usually one sequence. A new one starts wherever the template rewrites earlier turns."""
        text, spans = "", list[tuple[int, int]]()
        for turn, message in enumerate(chat.messages):
            if not is_target(message):
                continue
            through = self._render(Chat(chat.messages[: turn + 1], chat.tools))
            if not through.startswith(text):
                yield Rendered(text, spans)
                spans = []
            text = through
            written = text.rstrip().removesuffix(self.end_of_turn if message.get("cut_off") else "")
            spans.append((shared_length(self._prompt(chat, turn), text), len(written)))
        yield Rendered(text, spans)

    @cached_property
    def end_of_turn(self) -> str:
        return self._render(Chat([_USER, {**_REPLY, "content": _MARKER}])).rpartition(_MARKER)[2].rstrip()

    def dropped_content(self, chat: Chat) -> list[str]:
        """The kinds of content in this chat that the template does not render."""
        return [kind for kind in self._ignored if kind in _contents(chat)]

    @cached_property
    def _ignored(self) -> list[str]:
        return [kind for kind, probe in _PROBES.items() if self._ignores(probe)]

    def _ignores(self, probe: Chat) -> bool:
        try:
            return _MARKER not in self._render(probe)
        except BrokenRecord:
            return False  # not a silent drop: such a record raises too

    def _prompt(self, chat: Chat, turn: int) -> str:
        if turn:
            return self._render(Chat(chat.messages[:turn], chat.tools), for_generation=True)
        # An empty chat cannot be rendered, so render a lone reply and take the text before it.
        return self._render(Chat([{**_REPLY, "content": _MARKER}], chat.tools)).partition(_MARKER)[0]

    def _render(self, chat: Chat, *, for_generation: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                chat.messages, tools=chat.tools, add_generation_prompt=for_generation, tokenize=False, **self._arguments
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise BrokenRecord(
                f"the model's chat template refuses the messages ({error}). "
                "Change them, or set data.use_template=false."
            ) from error


def render_without_template(chat: Chat, start_of_text: str, end_of_reply: str) -> Rendered:
    """The format used without a chat template: paragraphs that start with "User:" and "Assistant:"."""
    text = start_of_text + (f"Tools: {_json(chat.tools)}\n\n" if chat.tools else "")
    spans = []
    for message in chat.messages:
        calls = [_json(call["function"]) for call in message.get("tool_calls", [])]
        body = "\n".join(part for part in (_reasoning(message), message["content"], *calls) if part)
        text += f"{message['role'].capitalize()}:"
        start = len(text)
        text += f" {body}{end_of_reply if message['role'] == 'assistant' else ''}"
        if is_target(message):
            spans.append((start, len(text.removesuffix(end_of_reply if message.get("cut_off") else ""))))
        text += "\n\n"
    return Rendered(text[: spans[-1][1]] if spans else start_of_text, spans)


def is_target(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def _contents(chat: Chat) -> Iterator[str]:
    if chat.tools:
        yield "tool definitions"
    for message in chat.messages:
        if message["role"] == "system":
            yield "system messages"
        if message["role"] == "tool":
            yield "tool results"
        if "tool_calls" in message:
            yield "tool calls"
        if _reasoning(message):
            yield "reasoning"


def _reasoning(message: Message) -> str:
    return str(message.get("reasoning_content") or message.get("thinking") or message.get("reasoning") or "")


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the longest common prefix."""
    if second[: len(first)] == first:
        return len(first)
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), len(second))

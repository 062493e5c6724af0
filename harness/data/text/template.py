"""A chat template: renders messages as a server would, and finds out what the template expects and how it ends a turn.

Templates are programs that share few conventions, so each property is found by rendering a small chat with a marker.
"""

import json
import re
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple, cast

from harness.data.config import TextConfig
from harness.data.text.messages import REASONING_KEYS, reasoning_field
from harness.data.text.records import BrokenRecord, Chat, Message

MARKER = "lockstepmark"

# For a model that has no template, and for data.use_template=false.
_PLAIN = r"""
{%- if tools %}{{ 'Tools: ' + tools | tojson + '\n\n' }}{% endif %}
{%- for message in messages %}
  {%- set calls = (message.tool_calls or []) | map(attribute='function') | map('tojson') | list %}
  {{- message.role | capitalize + ': ' + ([message.reasoning_content, message.content] + calls) | select | join('\n') }}
  {{- eos_token if message.role == 'assistant' }}
  {{- '\n\n' if add_generation_prompt or not loop.last }}
{%- endfor %}
{{- 'Assistant:' if add_generation_prompt }}"""
_TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"
_COMMON_HEADERS = ("<|im_start|>", "<|start_header_id|>", "<start_of_turn>", "<|user|>", "<|assistant|>", "[/INST]")
_CALL_ID = "call00001"  # Mistral's templates insist on nine letters and digits


class _Dialect(NamedTuple):
    """The forms in which a template wants messages."""

    content_as_parts: bool = False
    arguments_as_text: bool = False
    omits_empty_content: bool = False  # beside a tool call, as transformers does with a null one
    reasoning_key: str | None = None


class Ending(NamedTuple):
    """How a template ends a reply."""

    stop: str = ""  # the token at which generation stops; empty if there is none
    trailer: str = ""  # what the template writes after it, such as a newline or the next turn's header
    is_missing: bool = False  # the template writes `stop` only once another message follows


class ChatTemplate:
    def __init__(self, config: TextConfig, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.is_plain = not (config.use_template and tokenizer.chat_template)
        self._plain = plain_template(tokenizer) if self.is_plain else None
        self.source = self._plain or _all_text(tokenizer.chat_template)
        self.date = config.template_date or date.today().isoformat() if "strftime_now" in self.source else None
        self._preamble = _fixed_date(self.source, date.fromisoformat(self.date)) if self.date else ""
        variables = tokenizer.special_tokens_map | config.template_args
        self._variables = {name: value for name, value in variables.items() if name in self.source}  # each costs time

    def render(self, chat: Chat, *, for_generation: bool = False) -> str:
        return self._render(chat, self._dialect, for_generation=for_generation)

    def prompt(self, chat: Chat) -> str:
        """What a server shows the model before its next reply."""
        if chat.messages:
            return self.render(chat, for_generation=True)
        # An empty chat cannot be rendered, so take what precedes a lone reply.
        return self.render(Chat([_reply(MARKER)], chat.tools)).partition(MARKER)[0].rstrip(" ")

    def content_of(self, generated: str) -> str:
        """Generated text as a message's content: without a leading space that rendering would add again."""
        return generated.removeprefix(" ") if self._adds_a_space else generated

    @cached_property
    def _adds_a_space(self) -> bool:
        return self.render(Chat([_user("a"), _reply(MARKER)])).startswith(f"{self.prompt(Chat([_user('a')]))} {MARKER}")

    @property
    def reasoning_key(self) -> str | None:
        """The field of a message from which it reads reasoning, if any."""
        return self._dialect.reasoning_key

    @cached_property
    def ending(self) -> Ending:
        return self._ending(_reply(MARKER), _user("a"))

    @cached_property
    def call_ending(self) -> Ending:
        """Of a reply that calls a tool."""
        if not self._shows([_user("a"), _call(MARKER)], self._dialect):
            return self.ending
        result = {"role": "tool", "tool_call_id": _CALL_ID, "content": "b"}
        if self.ending.is_missing:
            return self._next_header(_call(MARKER), result)
        # DeepSeek-V3 closes the turn only after two calls. What ends a lone call also stands between them.
        call = _call("a", MARKER) if self._shows([_user("a"), _call("a", MARKER)], self._dialect) else _call(MARKER)
        written = self._after_marker(_user("a"), call).removesuffix(self.ending.trailer).rstrip()
        last = next((tag for tag in self._tags.findall(written)[-1:] if written.endswith(tag)), "")
        return self.ending._replace(stop=last)

    @cached_property
    def headers(self) -> re.Pattern[str]:
        """Finds text that has been through this template already, or through a common one."""
        opening = self._tags.findall(self.prompt(Chat([_user(MARKER)])).rpartition(MARKER)[2])
        own = [tag for tag in opening if self.is_token(tag) and "think" not in tag]
        return re.compile("|".join(map(re.escape, [*own, *_COMMON_HEADERS])))

    def is_token(self, text: str) -> bool:
        return text in self._added_tokens

    @cached_property
    def _added_tokens(self) -> frozenset[str]:
        return frozenset(self.tokenizer.get_added_vocab())

    @cached_property
    def _tags(self) -> re.Pattern[str]:
        own = [token for token in self._added_tokens if token.strip()]
        tokens = sorted(filter(None, [*own, self.tokenizer.eos_token]), key=len, reverse=True)
        return re.compile("|".join([*map(re.escape, tokens), _TAG]))

    def _ending(self, reply: Message, following: Message) -> Ending:
        last = self._after_marker(_user("a"), reply)
        if not last.strip():
            return self._next_header(reply, following)
        if not (tags := self._tags.findall(last)):
            return Ending()
        # What ends only the last turn may follow the stop token: Phi-3 adds EOS, and some add the next header.
        ends_every_turn = self._after_marker(_user("a"), reply, following).startswith(last.rstrip())
        after_user = "" if ends_every_turn else self._after_marker(_user(MARKER))
        stop = next((tag for tag in tags if tag == self.tokenizer.eos_token or tag in after_user), tags[-1])
        return Ending(stop, last.partition(stop)[2])

    def _next_header(self, reply: Message, following: Message) -> Ending:
        """GLM, for one, has no end of turn: the model stops by writing the token that opens the next message."""
        last = self._after_marker(_user("a"), reply).rstrip()
        opening = self._tags.match(self._after_marker(_user("a"), reply, following).removeprefix(last).lstrip())
        return Ending(opening[0], is_missing=True) if opening and self.is_token(opening[0]) else Ending()

    def _after_marker(self, *messages: Message) -> str:
        return self.render(Chat(list(messages))).rpartition(MARKER)[2]

    @cached_property
    def _dialect(self) -> _Dialect:
        exchanges = [_user(MARKER), _reply("b")], [_user("a"), _reply(MARKER)]
        for dialect in (_Dialect(), _Dialect(content_as_parts=True)):
            if all(self._shows(exchange, dialect) for exchange in exchanges):
                break
        else:
            self._render(Chat(exchanges[0]), _Dialect())  # raises, if the template has a reason to give
            raise BrokenRecord("the chat template does not show what user and assistant say. Set model.chat_template.")
        for_calls = (
            dialect._replace(arguments_as_text=as_text, omits_empty_content=omits)
            for omits in (False, True)
            for as_text in (False, True)
        )
        dialect = next((each for each in for_calls if self._shows([_user("a"), _call(MARKER)], each)), dialect)
        for key in REASONING_KEYS:
            if any(self._shows([_user("a"), reply | {key: MARKER}], dialect) for reply in (_reply("b"), _call("b"))):
                return dialect._replace(reasoning_key=key)
        return dialect

    def _shows(self, messages: list[Message], dialect: _Dialect) -> bool:
        """Whether the marker comes out, other than inside a printed Python dict."""
        try:
            text = self._render(Chat(messages), dialect)
        except BrokenRecord:
            return False  # a record of this form is refused with the template's own words
        return MARKER in text and f"': '{MARKER}'}}" not in text

    def _render(self, chat: Chat, dialect: _Dialect, *, for_generation: bool = False) -> str:
        # What `apply_chat_template` calls in the end. Its own conversions would add a third to the time.
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            texts, _ = cast(Any, render_jinja_template)(  # its annotations are wrong
                [[_in_dialect(message, dialect) for message in chat.messages]],
                tools=chat.tools,
                chat_template=self._preamble + (self._plain or self.tokenizer.get_chat_template(tools=chat.tools)),
                add_generation_prompt=for_generation,
                **self._variables,
            )
            return texts[0]
        except Exception as error:  # a template can fail in any way
            raise BrokenRecord(
                f"the model's chat template refuses the messages ({error}). "
                "Change them, or set model.chat_template or data.use_template=false."
            ) from error


def plain_template(tokenizer: Any) -> str:
    """Paragraphs that start with "User:" and "Assistant:"."""
    return ("{{ bos_token }}" if start_of_text(tokenizer) else "") + _PLAIN


def start_of_text(tokenizer: Any) -> str:
    """The BOS token if this tokeniser adds it to plain text, else "". Many define one and never add it."""
    return tokenizer.bos_token if tokenizer("a").input_ids[0] == tokenizer.bos_token_id else ""


def _fixed_date(source: str, day: date) -> str:
    """A macro that hides transformers' `strftime_now`, since a template cannot be handed a function."""
    codes = sorted(set(re.findall(r"(?<!\{)%-?[A-Za-z]", source)))
    filled = "".join(f" | replace({code!r}, {day.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filled + " }}{% endmacro %}\n"


def _all_text(template: str | dict[str, str]) -> str:
    """A tokeniser may hold several templates by name, such as one for chats with tools."""
    return template if isinstance(template, str) else "".join(template.values())


def _in_dialect(message: Message, dialect: _Dialect) -> Message:
    if len(message) > 2:
        if dialect.reasoning_key and (reasoning := reasoning_field(message)):
            message = message | {dialect.reasoning_key: reasoning}
        if "tool_calls" in message and dialect.arguments_as_text:
            message = message | {"tool_calls": list(map(with_arguments_as_text, message["tool_calls"]))}
        if "tool_calls" in message and dialect.omits_empty_content and not message["content"]:
            return {key: value for key, value in message.items() if key != "content"}
    if dialect.content_as_parts:
        return message | {"content": [{"type": "text", "text": message["content"]}]}
    return message


def with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _user(content: str) -> Message:
    return {"role": "user", "content": content}


def _reply(content: str) -> Message:
    return {"role": "assistant", "content": content}


def _call(*arguments: str) -> Message:
    functions = [{"name": "f", "arguments": {"x": argument}} for argument in arguments]
    return _reply("") | {"tool_calls": [{"id": _CALL_ID, "type": "function", "function": each} for each in functions]}

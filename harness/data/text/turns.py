"""What the model reads and writes in one assistant turn.

The context is the template's rendering of the earlier messages with the generation prompt. The target is what the model
must write from there through its stop token. Usually that is what the reply adds to the rendering. But a template may
render earlier messages differently once a reply follows, open a reasoning block only in the generation prompt, or strip
a reply's reasoning; the target is then fitted to the context.
"""

import re
from typing import NamedTuple

from harness.data.text.messages import REASONING_KEYS, reasoning_field
from harness.data.text.records import Chat, Message, shared_length
from harness.data.text.template import MARKER, ChatTemplate

OPEN, CLOSE = "<think>", "</think>"
_CUT, _NO_REASONING = "lockstepcut", "lockstepnone"
_INLINE_BLOCK = re.compile(rf"\s*({OPEN})?(.*?){CLOSE}\s*", re.DOTALL)
_EMPTY_BLOCK = re.compile(rf"^\s*({OPEN})?\s*{CLOSE}\s*")
_HALF_A_TAG = re.compile(r"[<\[][^<>\[\]\s]*$")


class Turn(NamedTuple):
    context: str
    target: str
    after: str  # what follows the target in a sequence that ends with this turn
    stop: str | None  # the target's last token; empty if the template has none, and None if the reply was cut off


class ReplyText(NamedTuple):
    reasoning: str
    answer: str
    inline: str = ""  # the reasoning with its tags, if the content holds it

    @classmethod
    def of(cls, reply: Message, *, is_open: bool = False) -> "ReplyText":
        """`is_open` says that the prompt has opened the reasoning block, so that the content need not."""
        content = reply["content"]
        if reasoning := reasoning_field(reply):
            return cls(reasoning, content)
        if CLOSE in content and (block := _INLINE_BLOCK.match(content)) and (block[1] or is_open):
            return cls(block[2].strip(), content[block.end() :], block[0])
        if reply.get("cut_off") and (is_open or content.lstrip().startswith(OPEN)):
            return cls(content.lstrip().removeprefix(OPEN).strip(), "", content + CLOSE)
        return cls("", content)


def render_turn(template: ChatTemplate, history: Chat, reply: Message) -> Turn:
    context = template.prompt(history)
    if reply.get("cut_off") and "tool_calls" not in reply:
        return _cut_off_turn(template, history, context, reply)
    ending = template.call_ending if "tool_calls" in reply else template.ending
    written = _continuation(template, history, context, reply)
    target = written.removesuffix(ending.trailer).rstrip()
    after = written[len(target) :]
    if ending.is_missing:
        target, after = written + ending.stop, ""
    if reply.get("cut_off"):
        return Turn(context, target.removesuffix(ending.stop), "", None)
    stop = ending.stop if target.endswith(ending.stop) else ""
    return Turn(context, target, after if after.isspace() else "", stop)


def _cut_off_turn(template: ChatTemplate, history: Chat, context: str, reply: Message) -> Turn:
    """The target ends with the last character that the model wrote, before any tag that the template adds."""
    text = ReplyText.of(reply, is_open=_opens_reasoning(context))
    in_reasoning = not text.answer and CLOSE not in reply["content"] and (text.inline or text.reasoning)
    if not in_reasoning:
        marked = reply | {"content": reply["content"] + _CUT}
    elif text.inline:
        marked = reply | {"content": reply["content"] + _CUT + CLOSE}
    else:
        marked = _without_reasoning(reply, "") | {REASONING_KEYS[0]: text.reasoning + _CUT}
    target, found, after = _continuation(template, history, context, marked).rpartition(_CUT)
    return Turn(context, target, after if found and not (in_reasoning or template.is_plain) else "", None)


def _continuation(template: ChatTemplate, history: Chat, context: str, reply: Message) -> str:
    """The reply as the model would write it after `context`, with whatever the template adds at the end."""
    is_open = _opens_reasoning(context)
    text = ReplyText.of(reply, is_open=is_open)
    follows, written = _render_reply(template, history, context, reply)
    if follows and _holds_once(written, text, is_open=is_open):
        return written

    # Let the template place the reasoning. An empty one shows how it closes a block that its prompt has opened.
    bare, knows_tags = _without_reasoning(reply, text.answer), is_open or CLOSE in template.source
    gap = "\n" if re.search(rf"{OPEN}(\n|\\n)", template.source) else ""
    block = text.inline or f"{OPEN}{gap}{text.reasoning}{gap}{CLOSE}{gap}{gap}"
    forms = [bare | {template.reasoning_key: text.reasoning or _NO_REASONING}] if template.reasoning_key else []
    if text.reasoning and knows_tags and not text.inline:
        forms.append(bare | {"content": block + text.answer})
    for form in forms:
        follows, written = _render_reply(template, history, context, form)
        if follows and _holds_once(written, text, is_open=is_open):
            return written.replace(_NO_REASONING, "")

    follows, written = _render_reply(template, history, context, bare)
    answer = _EMPTY_BLOCK.sub("", written)
    if is_open:
        return block.lstrip().removeprefix(OPEN).removeprefix(context.rpartition(OPEN)[2]) + answer
    if context.rstrip().endswith(CLOSE):  # the prompt has switched reasoning off
        return written if follows else answer
    return block + answer if follows and text.reasoning and (text.inline or knows_tags) else written


def _render_reply(template: ChatTemplate, history: Chat, context: str, reply: Message) -> tuple[bool, str]:
    """Whether the reply's rendering continues the generation prompt, and its text from where the two part."""
    full = template.render(Chat([*history.messages, reply], history.tools))
    if not full.startswith(context):
        # The history itself may differ, so compare only what follows its last text.
        marked = [
            each | {"content": each["content"] + MARKER} if each["content"] else each for each in history.messages
        ]
        context = template.prompt(Chat(marked, history.tools)).rpartition(MARKER)[2]
        full = template.render(Chat([*marked, reply], history.tools)).rpartition(MARKER)[2]
    if full.startswith(context):
        return True, full[len(context) :]
    return False, full[len(_HALF_A_TAG.sub("", full[: shared_length(context, full)])) :]


def _holds_once(written: str, text: ReplyText, *, is_open: bool) -> bool:
    """Whether `written` has the reply's reasoning, and no second pair of tags."""
    if not (text.reasoning or text.inline):
        return True
    doubled = written.count(CLOSE) > 1 + text.answer.count(CLOSE) or (is_open and written.lstrip().startswith(OPEN))
    reasoning = text.reasoning.strip()
    return not doubled and (not reasoning or written.count(reasoning) > text.answer.count(reasoning))


def _opens_reasoning(context: str) -> bool:
    return context[-32:].rstrip().endswith(OPEN)


def _without_reasoning(reply: Message, content: str) -> Message:
    return {key: value for key, value in reply.items() if key not in REASONING_KEYS} | {"content": content}

"""A prompt on its way to being answered, turn by turn."""

from dataclasses import dataclass
from typing import Any

from harness.data.text.samples import Chat
from harness.losses.draft.decoding.chat import ChatFormat
from harness.regenerate.prompts import Prompt


@dataclass(frozen=True)
class Reply:
    message: dict[str, Any]
    cut_off: bool


@dataclass(frozen=True)
class Limits:
    new_tokens: int  # of one reply
    length: int  # of a conversation


class Conversation:
    def __init__(self, prompt: Prompt, chat_format: ChatFormat, limits: Limits) -> None:
        self.prompt, self._format, self._limits = prompt, chat_format, limits
        self.chat = Chat([], prompt.tools)
        self.replies: list[Reply] = []
        self.ids: list[int] = []  # what the next reply follows
        self.room = 0  # tokens that the next reply may take; 0 once the conversation is over
        self._advance()

    @property
    def out_of_room(self) -> bool:
        """Whether it ended for its length, with turns still to answer."""
        return not self.room and len(self.chat.messages) < len(self.prompt.script)

    def add(self, reply: Reply) -> None:
        self.replies.append(reply)
        self.chat.messages.append({**reply.message, "cut_off": True} if reply.cut_off else reply.message)
        self._advance()

    def record(self) -> dict[str, Any]:
        return {"messages": self.chat.messages, **({"tools": self.chat.tools} if self.chat.tools else {})}

    def _advance(self) -> None:
        rest = self.prompt.script[len(self.chat.messages) :]
        self.room = 0
        if not rest:
            return
        given = [message for message in rest[: rest.index(None)] if message]
        self.ids = self._format.prompt(Chat(self.chat.messages + given, self.chat.tools), self.prompt.place)
        self.room = max(0, min(self._limits.new_tokens, self._limits.length - len(self.ids)))
        if self.room:
            self.chat.messages.extend(given)

"""A prompt on its way to being answered, turn by turn."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.data.randomness import keyed_rng
from harness.data.text.samples import Chat
from harness.generation.chat import ChatFormat
from harness.generation.prompts import Prompt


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
        self.ids: list[int] = []  # what the next reply follows
        self.room = 0  # tokens that the next reply may take; 0 once the conversation is over
        self._advance()

    @property
    def out_of_room(self) -> bool:
        """Whether it ended for its length, with turns still to answer."""
        return not self.room and len(self.chat.messages) < len(self.prompt.script)

    def rng(self, seed: int) -> np.random.Generator:
        """For sampling the next reply. It does not depend on the batch or the server."""
        return keyed_rng(seed, "answer", self.prompt.index, len(self.replies))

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
